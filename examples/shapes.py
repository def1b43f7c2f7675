"""Data for the examples that needs no download: small pictures of a disc, a square, a ring or a cross."""

import torch
from torch.utils.data import TensorDataset

SIZE, CLASSES = 16, 4


def shapes(count: int, seed: int, noise: float = 0.0):
    """Images in [0, 1] plus noise, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    across, down, reach = torch.rand(3, count, 1, 1, generator=generator)
    steps = torch.arange(SIZE) - (SIZE - 1) / 2
    x, y, radius = (steps - 4 * across + 2).abs(), (steps[:, None] - 4 * down + 2).abs(), 4 + 1.5 * reach
    round_, square = radius - x.hypot(y), radius - x.maximum(y)
    depths = torch.stack([round_, square - 0.5, round_.minimum(2 - round_), square.minimum(1.2 - x.minimum(y))])
    images = (depths[labels, torch.arange(count)] + 0.5).clamp(0, 1)[:, None]
    return TensorDataset(images + noise * torch.randn(images.shape, generator=generator), labels)
