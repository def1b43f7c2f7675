"""A classifier as ImageNet scripts train it: mixup, a `DistributedSampler`, SGD, and a `StepLR` by epochs.

    onward run examples/mixup_classifier.py --nproc 2

Needs `onward[torchmetrics]`.
"""

import numpy as np
import torch
from shapes import CLASSES, shapes
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from onward import Config
from onward import LazyCall as L


def convnet(width: int):
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, width, 3, 2, 1), nn.GroupNorm(4, width), nn.ReLU()),
        nn.Sequential(nn.Conv2d(width, 2 * width, 3, 2, 1), nn.GroupNorm(4, 2 * width), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(32 * width, CLASSES)),
    )


def training_loader(samples: int, batch_size: int, shuffle: bool):
    """Onward calls `set_epoch`, and shares the data out among whatever ranks there are."""
    dataset = shapes(samples, seed=0, noise=0.4)
    ranks = {} if torch.distributed.is_initialized() else {"num_replicas": 1, "rank": 0}
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=shuffle, **ranks))


def step(model, batch, ctx):
    images, labels = batch
    alpha = ctx.config.vars.mixup if ctx.training else 0
    share, others = np.random.beta(alpha, alpha) if alpha else 1.0, torch.randperm(len(images))
    logits = model(share * images + (1 - share) * images[others])
    own, mixed_in = (nn.functional.cross_entropy(logits, each) for each in (labels, labels[others]))
    return {"loss": share * own + (1 - share) * mixed_in, "preds": logits, "target": labels}


config = Config(
    vars={"mixup": 0.2},
    model=L(convnet)(width=16),
    step=step,
    optimizer=L(torch.optim.SGD)(lr=0.02, momentum=0.9, weight_decay=1e-4),
    scheduler=L(torch.optim.lr_scheduler.StepLR)(step_size=2, gamma=0.1),
    dataloader_train=L(training_loader)(samples=4096, batch_size=32, shuffle=True),
    dataloader_val=L(DataLoader)(dataset=L(shapes)(count=1000, seed=1, noise=0.4), batch_size=250),
    metrics={"accuracy": L("torchmetrics.classification.MulticlassAccuracy")(num_classes=CLASSES, average="micro")},
    trainer={"max_epochs": 5, "scheduler_interval": "epoch", "global_batch_size": 64},
    checkpoint={"monitor": "val_accuracy", "mode": "max"},
)
