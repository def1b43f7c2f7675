"""Frozen parameters that a checkpoint leaves out, and holds only a hash of."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.weights import own_name
from onward.parallel.world import World
from onward.runs.checkpoints import new_checksum
from onward.shards import is_cut, local

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_CHUNK = 1 << 24


def _named(model: nn.Module) -> dict[str, nn.Parameter]:
    return {own_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}


def trained_names(model: nn.Module, with_state: Collection[str]) -> dict[str, bool]:
    """The parameters that are trainable, or that an optimizer has state for. A mapping, so that stages' merge."""
    return {name: True for name, each in _named(model).items() if each.requires_grad or name in with_state}


class FrozenWeights:
    """`requires_grad` is not trusted: a callback may move a frozen teacher."""

    def __init__(self, model: nn.Module, world: World, leaves_out: bool) -> None:
        self._world, self._parameters = world, _named(model)
        self._untouched = {name for name, each in self._parameters.items() if leaves_out and not each.requires_grad}
        self.hashes: dict[str, str] = {}
        self._sums: dict[str, int] = {}
        self._any = False  # On any rank.

    def differing(self, saved: dict[str, str]) -> list[str]:
        """Those whose hash is not the saved one. A collective."""
        self.hashes = {name: _hash(each) for name, each in self._parameters.items() if name in saved}
        own = [name for name, found in self.hashes.items() if found != saved[name]]
        return list(dict.fromkeys(name for of_rank in self._world.gather(own) for name in of_rank))

    def limit_to(self, names: Collection[str]) -> None:
        """The others come from a checkpoint, so building the model again would not bring them back."""
        self._untouched &= set(names)

    def settle(self) -> None:
        """Once the weights are loaded. A collective."""
        own = {name: each for name, each in self._parameters.items() if name in self._untouched}
        self.hashes = {name: self.hashes.get(name) or _hash(each) for name, each in own.items()}
        self._sums, self._any = self._summed(), self._world.agree(bool(own))[0]

    def still_untouched(self) -> dict[str, str]:
        """Their hashes, by name. A collective."""
        if self._any:
            sums = self._summed()
            moved = [name for name in sums if sums[name] != self._sums[name] or self._parameters[name].requires_grad]
            for name in (name for of_rank in self._world.gather(moved) for name in of_rank):
                self.hashes.pop(name, None)
        return dict(self.hashes)

    def _summed(self) -> dict[str, int]:
        """Far quicker than a hash, and done on the device."""
        sums = [_sum_of_bits(local(self._parameters[name].detach())) for name in self.hashes]
        return dict(zip(self.hashes, torch.stack(sums).tolist() if sums else (), strict=True))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    bits = tensor.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK)]).sum()


def _hash(parameter: Any) -> str:
    """Of the whole tensor, and so the same in every layout."""
    whole = parameter.detach().full_tensor() if is_cut(parameter) else parameter.detach()
    checksum = new_checksum()
    checksum.update(f"{whole.dtype}{list(whole.shape)}".encode())
    checksum.update(whole.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return checksum.hexdigest()
