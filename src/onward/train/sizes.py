"""How a global batch is cut up, and how many iterations the run has."""

import math
from dataclasses import dataclass
from fractions import Fraction

from onward.config.sections import TrainerConfig
from onward.data.feed import Feed
from onward.errors import ConfigError


@dataclass(frozen=True)
class Sizes:
    micro_batches: int  # In an iteration.
    global_batch: int | None  # None where the loader has no batch size.
    max_iter: int | None
    max_epochs: int | None  # Only where it could not be turned into iterations.

    @classmethod
    def of(cls, config: TrainerConfig, feed: Feed) -> "Sizes":
        count = _micro_batches(config, feed.batch_size)
        global_batch = feed.batch_size and feed.batch_size * count
        if config.max_epochs is None:
            return cls(count, global_batch, config.max_iter, None)
        epochs = Fraction(str(config.max_epochs))  # In floats, 0.07 x 100 is more than 7.
        if feed.epoch_size is not None:
            iterations = math.ceil(epochs * feed.epoch_size / (global_batch or count))
            return cls(count, global_batch, min(iterations, config.max_iter or iterations), None)
        if epochs.denominator != 1:
            raise ConfigError(
                f"trainer.max_epochs={config.max_epochs} needs data with a length; "
                "give a whole number of epochs, or trainer.max_iter"
            )
        return cls(count, global_batch, config.max_iter, int(epochs))

    def reached(self, iteration: int, epoch: int) -> bool:
        return iteration >= (self.max_iter or math.inf) or epoch >= (self.max_epochs or math.inf)


def _micro_batches(config: TrainerConfig, micro: int | None) -> int:
    wanted, count = config.global_batch_size, config.grad_accum_iter
    if wanted is None:
        return count or 1
    if micro is None:
        raise ConfigError(
            "trainer.global_batch_size needs a loader with a batch_size; set trainer.grad_accum_iter instead"
        )
    if wanted % micro:
        near = [each for each in (wanted // micro * micro, (wanted // micro + 1) * micro) if each]
        raise ConfigError(
            f"trainer.global_batch_size={wanted} is not a multiple of the loader's batch_size={micro}; "
            f"use {' or '.join(map(str, near))}, or another batch_size"
        )
    if count is not None and count * micro != wanted:
        raise ConfigError(
            f"trainer.global_batch_size={wanted} is not batch_size={micro} x trainer.grad_accum_iter={count}; "
            "set only one of the two"
        )
    return wanted // micro
