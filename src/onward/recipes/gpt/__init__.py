"""A character-level GPT that trains on a CPU in minutes, with the settings of nanoGPT's CPU example."""

import torch
from torch.utils.data import DataLoader

from onward.config.lazy import LazyCall as L
from onward.config.sections import Config
from onward.optim import WarmupCosineLR
from onward.recipes.gpt.model import GPT, decay_matrices_only, step
from onward.recipes.gpt.sampling import PrintSample
from onward.recipes.gpt.text import TrainingWindows, ValidationWindows, alphabet_of


def make_config() -> Config:
    text = {"text": "${vars.text}", "context": "${vars.context}"}
    config = Config(
        vars={"text": "", "context": 64},
        model=L(GPT)(
            alphabet=L(alphabet_of)(text="${vars.text}"),
            context="${vars.context}",
            layers=4,
            heads=4,
            width=128,
            dropout=0.0,
        ),
        step=step,
        optimizer=L(torch.optim.AdamW)(
            params=L(decay_matrices_only)(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=True
        ),
        scheduler=L(WarmupCosineLR)(warmup_iter=100, warmup_factor=0.01, alpha=0.1),
        dataloader_train=L(DataLoader)(dataset=L(TrainingWindows)(**text), batch_size=12, shuffle=True),
        dataloader_val=L(DataLoader)(dataset=L(ValidationWindows)(**text), batch_size=32),
    )
    config.trainer.max_iter = 2000
    config.trainer.clip_grad_norm = 1.0
    config.trainer.validation_iter = 500
    config.trainer.skip_first_validation = True
    config.trainer.callbacks = {"sample": L(PrintSample)(characters=300, temperature=0.8)}
    config.model_parallel.tensor_plan = {
        "blocks.*.attention.qkv": "colwise",
        "blocks.*.attention.out": "rowwise",
        "blocks.*.up": "colwise",
        "blocks.*.down": "rowwise",
    }
    config.telemetry = {"seq_length": "${vars.context}"}  # type: ignore[assignment]
    return config


def make_baby_config() -> Config:
    """nanoGPT's example for a GPU."""
    return _enlarged(context=256, batch_size=64, layers=6, heads=6, width=384, dropout=0.2)


def make_124m_config() -> Config:
    """The shapes of the smallest GPT-2, with its vocabulary rounded up to a multiple of 64."""
    config = _enlarged(context=1024, batch_size=16, layers=12, heads=12, width=768, vocabulary=50_304)
    config.optimizer.lr, config.optimizer.betas = 6e-4, (0.9, 0.95)
    return config


def _enlarged(context: int, batch_size: int, **model: float) -> Config:
    config = make_config()
    config.vars["context"], config.trainer.max_iter, config.trainer.precision = context, 5000, "bf16"
    config.dataloader_train.batch_size = config.dataloader_val.batch_size = batch_size
    config.model.update(model)
    return config
