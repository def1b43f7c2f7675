"""A small convolutional network, for IDX files such as Fashion-MNIST's or for a folder of images for each class."""

import torch
from torch.utils.data import DataLoader

from onward.config.lazy import LazyCall as L
from onward.config.sections import Config
from onward.optim import WarmupCosineLR, get_default_optimizer_params
from onward.recipes.image_classifier.images import Images, shape_of
from onward.recipes.image_classifier.model import convnet, step


def make_config() -> Config:
    source = {"data": "${vars.data}", "size": "${vars.size}"}
    training = L(Images)(**source, split="train", shift=2, flip=True)
    config = Config(
        vars={"data": "/usr/share/datasets/fashion-mnist", "size": 32},
        model=L(convnet)(shape=L(shape_of)(**source), width=24, dropout=0.1),
        step=step,
        optimizer=L(torch.optim.AdamW)(
            params=L(get_default_optimizer_params)(weight_decay_norm=0.0, weight_decay_bias=0.0),
            lr=4e-3,
            weight_decay=0.05,
            fused=True,
        ),
        scheduler=L(WarmupCosineLR)(warmup_ratio=0.05),
        dataloader_train=L(DataLoader)(dataset=training, batch_size=128, shuffle=True, num_workers=1),
        dataloader_val=L(DataLoader)(dataset=L(Images)(**source, split="val"), batch_size=256),
        dataloader_test=L(DataLoader)(dataset=L(Images)(**source, split="test"), batch_size=256),
    )
    config.trainer.max_epochs = 6
    config.trainer.memory_format = "channels_last"
    config.trainer.skip_first_validation = True
    config.trainer.ema.s = 0.05
    config.checkpoint.monitor, config.checkpoint.mode = "val_accuracy", "max"
    return config
