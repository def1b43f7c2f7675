"""The `gpt` recipe as a script, by hand and under each peer: the same model, schedule, validations, saves and sample.

    python benchmarks/gpt_scripts.py SIDE FOLDER ITERATIONS

Each goes on from the checkpoint in FOLDER if there is one.
"""

import importlib.util
import math
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

# The recipe's model and text, without the time that the rest of its package takes to import.
sys.modules["onward.recipes.gpt"] = importlib.util.module_from_spec(importlib.util.find_spec("onward.recipes.gpt"))

from onward.recipes.gpt import model as recipe  # noqa: E402
from onward.recipes.gpt.text import TrainingWindows, ValidationWindows, alphabet_of  # noqa: E402

CONTEXT, BATCH_SIZE, EVERY = 64, 12, 500
steps = 0


def step(model, batch):
    """With LEAVE_EARLY set, the process ends as soon as it has made one iteration."""
    global steps
    if (steps := steps + 1) == 2 and "LEAVE_EARLY" in os.environ:
        os._exit(0)
    return recipe.step(model, batch)


def parts(length, fused=True):
    model = recipe.GPT(alphabet_of(""), CONTEXT, layers=4, heads=4, width=128, dropout=0.0)
    groups = recipe.decay_matrices_only(model)
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=fused)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(1, 0.01 + done / 100) * (0.55 + 0.45 * math.cos(math.pi * done / length))
    )
    training = DataLoader(TrainingWindows("", CONTEXT), BATCH_SIZE, shuffle=True)
    return model, optimizer, schedule, training, DataLoader(ValidationWindows("", CONTEXT), 32)


@torch.no_grad()
def validate(model, batches):
    model.eval()
    outputs = [recipe.step(model, batch) for batch in batches]
    model.train()
    print(sum(each["loss"] * each["weight"] for each in outputs) / sum(each["weight"] for each in outputs))


@torch.no_grad()
def sample(model):
    codes = torch.zeros(1, 1, dtype=torch.long)
    model.eval()
    for _ in range(300):
        odds = (model(codes[:, -CONTEXT:])[:, -1] / 0.8).softmax(-1)
        codes = torch.cat([codes, torch.multinomial(odds, 1)], dim=1)
    print("".join(model.alphabet[code] for code in codes[0].tolist()))


def by_hand(folder, length, fused=True):
    model, optimizer, schedule, training, validation = parts(length, fused)
    stateful, path = (model, optimizer, schedule), folder / "last.pt"
    if path.exists():
        for each, state in zip(stateful, torch.load(path), strict=True):
            each.load_state_dict(state)
    for iteration, batch in zip(range(schedule.last_epoch + 1, length + 1), training, strict=False):
        loss = step(model, batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if iteration % 10 == 0:
            print(iteration, loss.item())
        if iteration % EVERY == 0 or iteration == length:
            validate(model, validation)
            torch.save([each.state_dict() for each in stateful], path)
    sample(model)


def by_accelerate(folder, length):
    from accelerate import Accelerator

    accelerator, path = Accelerator(cpu=True), folder / "state"
    model, optimizer, schedule, training, validation = accelerator.prepare(*parts(length))
    if path.exists():
        accelerator.load_state(str(path))
    for iteration, batch in zip(range(schedule.scheduler.last_epoch + 1, length + 1), training, strict=False):
        loss = step(model, batch)["loss"]
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if iteration % 10 == 0:
            print(iteration, loss.item())
        if iteration % EVERY == 0 or iteration == length:
            validate(model, validation)
            accelerator.save_state(str(path), safe_serialization=False)  # safetensors would drop the tied head.
    sample(model)


def by_lightning(folder, length):
    import lightning

    model, optimizer, schedule, training, validation = parts(length)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return step(self.model, batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", recipe.step(self.model, batch)["loss"])

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=length,
        gradient_clip_val=1.0,
        val_check_interval=EVERY,
        num_sanity_val_steps=0,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=min(EVERY, length))],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), training, validation, ckpt_path=max(folder.glob("*.ckpt"), default=None))
    sample(model)


def by_hugging_face(folder, length):
    import transformers

    model, optimizer, schedule, training, validation = parts(length)
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())  # It cannot save tied weights.
    optimizer.param_groups[0]["params"].append(model.head.weight)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return training

        def compute_loss(self, model, inputs, **_):
            return step(model, inputs)["loss"]

    class Validation(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            validate(model, validation)

    arguments = transformers.TrainingArguments(
        folder, max_steps=length, save_steps=EVERY, logging_steps=10, use_cpu=True, report_to="none", disable_tqdm=True
    )
    trainer = Trainer(model, arguments, optimizers=(optimizer, schedule), callbacks=[Validation()])
    trainer.train(resume_from_checkpoint=any(folder.iterdir()))
    sample(model)


SIDES = {
    "by hand": by_hand,
    "by hand, not fused": lambda folder, length: by_hand(folder, length, fused=None),
    "Lightning": by_lightning,
    "Accelerate": by_accelerate,
    "HF Trainer": by_hugging_face,
}

if __name__ == "__main__":
    side, folder, length = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    SIDES[side](Path(folder), int(length))
