"""A small Lightning job. As a script it fits several times in one process, under the strategy that it is given."""

import os
import signal
import sys

import lightning
import torch
from jobs import Points, net
from torch.utils.data import DataLoader

from onward.integrations.lightning import exp_manager


class Model(lightning.LightningModule):
    def __init__(self, at_step=None):
        super().__init__()
        self.net, self.at_step, self.validated = net(), at_step or {}, []

    def training_step(self, batch):
        self.at_step.get(self.global_step, list)()
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.losses = [torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])]

    def on_validation_epoch_end(self):
        self.validated.append(self.global_step)
        self.log("val_loss", torch.stack(self.losses).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)

    def train_dataloader(self):
        return DataLoader(Points(80, noisy=False, delay=float(os.environ.get("DELAY", "0"))), batch_size=4)

    def val_dataloader(self):
        return DataLoader(Points(4, noisy=False), batch_size=4)


def make_trainer(**arguments):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(
        **{"accelerator": "cpu", "val_check_interval": 5, "max_steps": 10_000, **quiet, **arguments}
    )


RESUMING = {"explicit_log_dir": "run", "resume_if_exists": True, "resume_ignore_no_checkpoint": True}

if __name__ == "__main__":
    for limit in ["00:00:00:03"] * 3 + [None]:
        trainer = make_trainer(strategy=sys.argv[1], devices=1 + (sys.argv[1] == "ddp"))
        exp_manager(trainer, {**RESUMING, "max_time_per_run": limit, "checkpoint_callback_params": {"save_top_k": 1}})
        if limit is None and trainer.global_rank == trainer.world_size - 1:
            hook = lightning.pytorch.callbacks.LambdaCallback(
                on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM)
            )
            trainer.callbacks.insert(0, hook)
        trainer.fit(Model())
        if trainer.is_global_zero:
            print(trainer.global_step, flush=True)
