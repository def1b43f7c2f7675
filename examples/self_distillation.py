"""Self-distillation in DINO's manner. The teacher follows the student, which Muon trains beside AdamW.

onward run examples/self_distillation.py
"""

import copy
import math

import torch
from shapes import SIZE, shapes
from torch import nn
from torch.utils.data import DataLoader

from onward import Callback, Config
from onward import LazyCall as L
from onward.optim import WarmupCosineLR


class Pair(nn.Module):
    """The teacher is a part of the model, so that it is saved."""

    def __init__(self, width: int, prototypes: int):
        super().__init__()
        hidden = (nn.Linear(SIZE * SIZE, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.student = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, prototypes))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)


def hidden_matrices(model):
    return [model.student[1].weight, model.student[3].weight]


def the_rest(model):
    return [each for each in model.student.parameters() if each not in set(hidden_matrices(model))]


def step(model, batch, ctx):
    """Each of two views learns what the teacher makes of the other."""
    images, noise = batch[0], ctx.config.vars.noise
    views = torch.stack([images, images.flip(-1)])
    views = (views + noise * torch.randn_like(views)).flatten(0, 1)
    with torch.no_grad():
        scores = model.teacher(views)
        targets = ((scores - scores.mean(0)) / 0.04).softmax(1)  # Centring keeps one prototype from winning all.
    return nn.functional.cross_entropy(model.student(views) / 0.1, targets.roll(len(images), 0))


class MoveTeacher(Callback):
    """Its momentum rises to 1 along a cosine."""

    def __init__(self, momentum: float):
        self.momentum = momentum

    @torch.no_grad()
    def on_after_update(self, ctx):
        share = (1 - self.momentum) * (1 + math.cos(math.pi * ctx.iteration / ctx.max_iter)) / 2
        for follower, leader in zip(ctx.model.teacher.parameters(), ctx.model.student.parameters(), strict=True):
            follower.lerp_(leader, share)


config = Config(
    vars={"noise": 0.2},
    model=L(Pair)(width=128, prototypes=32),
    step=step,
    optimizer={
        "muon": L(torch.optim.Muon)(params=L(hidden_matrices)(), lr=5e-3),
        "adamw": L(torch.optim.AdamW)(params=L(the_rest)(), lr=1e-3),
    },
    scheduler=L(WarmupCosineLR)(warmup_ratio=0.1),
    dataloader_train=L(DataLoader)(dataset=L(shapes)(count=8192, seed=0), batch_size=64, shuffle=True),
    trainer={"max_iter": 500, "clip_grad_norm": 3.0, "callbacks": {"teacher": L(MoveTeacher)(momentum=0.99)}},
)
