"""In LiBai's manner: a `Trainer` subclass that builds the parts, compiled, and run as a script.

python examples/libai_style.py trainer.max_epochs=3 --nproc 2
"""

from shapes import CLASSES, SIZE, shapes
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import LazyCall as L
from onward.optim import AdamW, WarmupMultiStepLR, get_default_optimizer_params


class Net(nn.Module):
    """The trainer calls it on the batch, and sums the entries with `loss` in their names."""

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(SIZE * SIZE, width), nn.LayerNorm(width), nn.GELU())
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images, labels):
        logits = self.head(self.body(images))
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"class_loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


class ShapeTrainer(onward.Trainer):
    @classmethod
    def build_model(cls, config):
        return Net(config.vars.width)

    @classmethod
    def build_train_loader(cls, config):
        return DataLoader(shapes(config.vars.samples, seed=0), config.vars.micro_batch_size, shuffle=True)

    @classmethod
    def build_test_loader(cls, config):
        return {"clean": DataLoader(shapes(500, seed=1), 100), "noisy": DataLoader(shapes(500, 1, noise=0.3), 100)}

    @classmethod
    def get_batch(cls, batch, device):
        images, labels = super().get_batch(batch, device)
        return {"images": images - 0.5, "labels": labels}


config = onward.Config(
    vars={"width": 128, "samples": 8000, "micro_batch_size": 16},
    optimizer=L(AdamW)(
        params=L(get_default_optimizer_params)(
            weight_decay_norm=0.0, weight_decay_bias=0.0, clip_grad_max_norm=1.0, clip_grad_norm_type=2.0
        ),
        lr=3e-3,
        do_bias_correction=True,
    ),
    scheduler=L(WarmupMultiStepLR)(warmup_ratio=0.05, milestones=[0.6, 0.9]),
    trainer={"type": ShapeTrainer, "max_epochs": 2, "global_batch_size": 32, "compile": True},
)

if __name__ == "__main__":
    onward.main(__file__)
