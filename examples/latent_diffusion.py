"""A small diffusion model in the latent space of a frozen encoder. It logs samples from its EMA weights.

onward run examples/latent_diffusion.py
onward report runs/default/default/latent_diffusion --html report.html
"""

import math

import torch
from shapes import CLASSES, SIZE, shapes
from torch import nn
from torch.utils.data import DataLoader

from onward import Callback, Config
from onward import LazyCall as L
from onward.optim import WarmupStableDecayLR


class Encoder(nn.Module):
    """In place of a pretrained autoencoder: the images' principal components."""

    def __init__(self, latents: int):
        super().__init__()
        pixels = shapes(2000, seed=2).tensors[0].flatten(1)
        variances, directions = torch.linalg.eigh(pixels.T.cov())
        self.register_buffer("mean", pixels.mean(0))
        self.register_buffer("basis", directions[:, -latents:])
        self.register_buffer("scale", variances[-latents:].mean().sqrt())

    def forward(self, images):
        return (images.flatten(1) - self.mean) @ self.basis / self.scale

    def decode(self, latents):
        return (self.scale * latents @ self.basis.T + self.mean).view(-1, 1, SIZE, SIZE)


class Denoiser(nn.Module):
    """Predicts the velocity of a latent that is mixed with noise at an angle between 0 and 90 degrees."""

    def __init__(self, latents: int, width: int, depth: int):
        super().__init__()
        self.inputs, self.labels = nn.Linear(latents + 16, width), nn.Embedding(CLASSES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.outputs = nn.Linear(width, latents)

    def forward(self, noisy, angle, labels):
        waves = (angle * torch.arange(1, 17, device=angle.device)).cos()
        hidden = self.inputs(torch.cat([noisy, waves], 1)) + self.labels(labels)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.outputs(hidden)


def step(model, batch, ctx):
    images, labels = batch
    clean = ctx.frozen_models["encoder"](images)
    noise, angle = torch.randn_like(clean), torch.rand_like(clean[:, :1]) * math.pi / 2
    noisy, velocity = angle.cos() * clean + angle.sin() * noise, angle.cos() * noise - angle.sin() * clean
    return nn.functional.mse_loss(model(noisy, angle, labels), velocity)


class LogSamples(Callback):
    """A row for each class, always from the same noise."""

    def __init__(self, steps: int):
        self.steps, self.turn = steps, math.pi / 2 / steps

    def on_validation_end(self, ctx):
        with ctx.whole_model(ema=True) as model:
            if ctx.rank == 0:
                labels = torch.arange(CLASSES, device=ctx.device).repeat_interleave(CLASSES)
                noise = torch.randn(len(labels), ctx.config.vars.latents, generator=torch.Generator().manual_seed(0))
                latents = noise.to(ctx.device)
                for left in range(self.steps, 0, -1):
                    velocity = model(latents, torch.full_like(latents[:, :1], left * self.turn), labels)
                    latents = math.cos(self.turn) * latents - math.sin(self.turn) * velocity
                ctx.log(samples=ctx.frozen_models["encoder"].decode(latents))


config = Config(
    vars={"latents": 64},
    model=L(Denoiser)(latents="${vars.latents}", width=192, depth=3),
    frozen_models={"encoder": L(Encoder)(latents="${vars.latents}")},
    step=step,
    optimizer=L(torch.optim.AdamW)(lr=2e-3, fused=True),
    scheduler=L(WarmupStableDecayLR)(warmup_iter=50, decay_ratio=0.3),
    dataloader_train=L(DataLoader)(dataset=L(shapes)(count=20_000, seed=0), batch_size=128, shuffle=True),
    dataloader_val=L(DataLoader)(dataset=L(shapes)(count=1000, seed=1), batch_size=250),
    trainer={"max_iter": 3000, "validation_iter": 500, "clip_grad_norm": 1.0, "ema": {"s": 0.1, "every": 2}},
)
config.trainer.callbacks = {"samples": L(LogSamples)(steps=40)}
