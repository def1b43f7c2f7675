"""The layout of one process. Layouts of many override what differs."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Scalar = float | Tensor  # On a GPU a number stays a tensor, because reading it would wait for the device.


class Outcome(NamedTuple):
    """What the step made of one micro-batch."""

    loss: Tensor | None
    weight: Scalar
    scalars: dict[str, Scalar]


class Layout:
    rank = 0
    data_parallel_size = 1

    def accumulate(self, forward: Callable[[int], Outcome], count: int, scale: Callable[[Tensor], Tensor]) -> Scalar:
        """Run forward and backward over an iteration's micro-batches.

        Returns the factor that turns the gradients into those of the weighted mean loss. The sum of
        the weights is known only at the end, so they are scaled as if each equalled the first.
        """
        expected: Scalar | None = None
        total: Scalar = 0.0
        for index in range(count):
            loss, weight, _ = forward(index)
            assert loss is not None
            if isinstance(weight, Tensor):
                if expected is None:
                    expected = torch.where(weight > 0, weight, 1.0) * count
                loss = torch.where(weight > 0, loss * (weight / expected), 0.0)
            elif weight == 0:
                continue
            else:
                expected = weight * count if expected is None else expected
                loss = loss if count == 1 else loss * (weight / expected)
            scale(loss).backward()
            total = total + weight
        return 1.0 if expected is None else expected / total

    def gradient_norm(self, gradients: Iterable[Tensor], norm_type: float) -> Tensor:
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        if not dense:
            return torch.zeros(())
        # Half precision would overflow long before any gradient does.
        wide = torch.float32 if all(each.dtype == torch.float16 for each in dense) else None
        norms = torch._foreach_norm(dense, norm_type, dtype=wide)
        device = norms[0].device
        stacked = torch.stack([each.to(device) for each in norms])
        norm: Tensor = torch.linalg.vector_norm(stacked, norm_type)
        return norm

    def weighted_means(self, outcomes: Iterable[Outcome]) -> dict[str, float]:
        """Of each scalar, over the micro-batches that have it. This waits for the device."""
        sums: dict[str, list[float]] = {}
        for _, weight, scalars in outcomes:
            if weight := float(weight):
                for key, value in scalars.items():
                    pair = sums.setdefault(key, [0.0, 0.0])
                    pair[0] += float(value) * weight
                    pair[1] += weight
        return {key: total / weight for key, (total, weight) in sums.items()}

    def agree(self, *flags: bool) -> tuple[bool, ...]:
        """Each flag is raised on all ranks if it is on any."""
        return flags
