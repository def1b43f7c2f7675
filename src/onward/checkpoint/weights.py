"""A model's weights under its own key names, whatever wraps it."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from onward.errors import RefusedError


def own_name(key: str) -> str:
    """Without the part that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {own_name(key): value for key, value in model.state_dict().items()}


def load_weights(model: nn.Module, saved: dict[str, Any]) -> None:
    """Load all of them, or refuse and load none."""
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():  # One that the first forward pass fills.
            if buffer is None and (key := own_name(f"{prefix}.{name}".lstrip("."))) in saved:
                module._buffers[name] = torch.empty_like(saved[key])
    current = model.state_dict()
    if misfit := _misfit({own_name(key): value for key, value in current.items()}, saved):
        raise RefusedError(
            f"the model does not fit this run's checkpoint: {misfit}; "
            "undo the change to the model, or start a new run with another job.name"
        )
    state: Any = OrderedDict((key, saved[own_name(key)]) for key in current)
    state._metadata = getattr(current, "_metadata", None)
    model.load_state_dict(state)


def _misfit(current: dict[str, Any], saved: dict[str, Any]) -> str | None:
    for key, value in current.items():
        if key not in saved:
            return f"{key} is new"
        if isinstance(value, torch.Tensor) and value.shape != saved[key].shape:
            return f"{key} has shape {list(value.shape)}, and had {list(saved[key].shape)}"
    return next((f"{key} is gone" for key in saved if key not in current), None)


class Switches:
    """Which parameters are frozen and which modules are in eval mode, where the run has changed that."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._read()

    def _holders(self) -> dict[str, dict[str, Any]]:
        return {
            "requires_grad": {own_name(name): each for name, each in self._model.named_parameters()},
            "training": {own_name(name): each for name, each in self._model.named_modules()},
        }

    def _read(self) -> dict[str, dict[str, bool]]:
        return {
            switch: {name: getattr(each, switch) for name, each in holders.items()}
            for switch, holders in self._holders().items()
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            switch: {name: on for name, on in values.items() if on != self._as_built[switch].get(name)}
            for switch, values in self._read().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        for switch, holders in self._holders().items():
            for name in state[switch].keys() & holders.keys():
                setattr(holders[name], switch, state[switch][name])
                self._as_built[switch][name] = not state[switch][name]  # A ready-made model comes changed.
