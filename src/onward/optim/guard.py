"""Which updates to skip, and the count of them. On a GPU all of it stays there until it is read."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WARM_UP = 20  # Updates, before there is a usual norm to compare with.
_FOLLOW = 0.05
_LARGEST_BUFFER_BYTES = 64 << 20


class Counts(NamedTuple):
    skipped: Any = 0
    in_a_row: Any = 0
    measured: Any = 0  # Finite norms.
    usual_norm: Any = 0.0


def _where(condition: Any, one: Any, other: Any) -> Any:
    return torch.where(condition, one, other) if isinstance(condition, Tensor) else one if condition else other


class Guard:
    def __init__(self, spike_factor: float | None) -> None:
        self._factor = spike_factor
        self._counts: tuple[Any, Any, Any, Any] = Counts()
        self.skipped_last: bool | Tensor = False

    def judge(self, norm: float | Tensor) -> bool | Tensor:
        """Whether to skip the update whose gradient has this norm."""
        value: Any = norm if isinstance(norm, float) else float(norm) if norm.is_cpu else norm.double()
        skipped, in_a_row, measured, usual = self._counts
        finite = good = value < math.inf
        if self._factor is not None:
            spike = finite & (measured >= _WARM_UP) & (usual > 0) & (value > self._factor * usual)
            # A spike counts as the limit, so that a lasting rise is soon usual.
            step = _where(spike, self._factor * usual, value) - usual
            usual = _where(finite, usual + step * _where(measured < 1 / _FOLLOW, 1 / (measured + 1), _FOLLOW), usual)
            measured, good = measured + finite * 1, finite ^ spike
        bad: bool | Tensor = good ^ True
        self.skipped_last = bad
        self._counts = skipped + bad * 1, (in_a_row + 1) * bad, measured, usual
        return bad

    def read(self) -> Counts:
        """This waits for the device."""
        return Counts(*(each.item() if isinstance(each, Tensor) else each for each in self._counts))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts = Counts(**state)


class BufferBackup:
    """What the forward passes of a skipped iteration wrote, as to BatchNorm's statistics, is taken back."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(module._buffers, name) for module in model.modules() for name in module._buffers]
        self._form: list[Any] = []
        self._kinds: list[_Kind] = []

    def _buffers(self) -> list[Tensor | None]:
        return [holder.get(name) for holder, name in self._places]

    def take(self) -> None:
        if not self._places:
            return
        buffers = self._buffers()
        if (form := _form_of(buffers)) != self._form:
            kinds: dict[Any, dict[int, Tensor]] = {}
            for index, each in enumerate(buffers):
                if each is not None and _may_change(each):
                    kinds.setdefault((each.dtype, each.device), {})[index] = each
            self._form, self._kinds = form, [_Kind(each) for each in kinds.values()]
        for kind in self._kinds:
            kind.take(buffers)

    def restore(self, wanted: bool | Tensor) -> None:
        if wanted is not False and self._kinds and _form_of(buffers := self._buffers()) == self._form:
            for kind in self._kinds:
                kind.restore(buffers, wanted)


def _form_of(buffers: list[Tensor | None]) -> list[Any]:
    return [each is not None and (each.shape, each.dtype) for each in buffers]


def _may_change(buffer: Tensor) -> bool:
    """Large ones and those of whole numbers are tables, masks and quantized weights."""
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_meta or 0 in buffer.stride():
        return False
    return buffer.nbytes <= _LARGEST_BUFFER_BYTES if buffer.is_floating_point() else buffer.numel() == 1


class _Kind:
    """Buffers of one dtype, in one flat tensor, so that a GPU can choose between old and new in one kernel."""

    def __init__(self, buffers: dict[int, Tensor]) -> None:
        self._indices, like = list(buffers), list(buffers.values())
        sizes = [each.numel() for each in like]
        self._flat = like[0].new_empty(1 if like[0].is_cpu else 2, sum(sizes))
        self._views = [
            [part.view(each.shape) for part, each in zip(row.split(sizes), like, strict=True)] for row in self._flat
        ]

    @torch.no_grad()
    def take(self, buffers: list[Any], row: int = 0) -> None:
        torch._foreach_copy_(self._views[row], [buffers[index] for index in self._indices])

    @torch.no_grad()
    def restore(self, buffers: list[Any], wanted: bool | Tensor) -> None:
        if isinstance(wanted, Tensor) and not self._flat.is_cpu:
            self.take(buffers, 1)
            torch.where(wanted, self._flat[0], self._flat[1], out=self._flat[0])
        elif not wanted:
            return
        torch._foreach_copy_([buffers[index] for index in self._indices], self._views[0])
