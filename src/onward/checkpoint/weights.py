"""A model's weights under its own key names, whatever wraps it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.tree import on_device
from onward.shards import cut_like


def own_name(key: str) -> str:
    """Without the part that `torch.compile` or a `checkpoint_wrapper` adds."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {own_name(key): value for key, value in model.state_dict().items()}


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied one is there under each of its names."""
    return {own_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}


@dataclass
class Fit:
    """How saved weights fit a model, by key."""

    loadable: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, str]  # With what is wrong.
    unwanted: list[str] = field(default_factory=list)

    @property
    def left_out(self) -> set[str]:
        return {*self.missing, *self.unexpected, *self.misshapen, *self.unwanted}

    def leave_out(self, matches: Callable[[str], bool]) -> bool:
        """Returns whether any key matched."""
        keys = [key for key in (*self.loadable, *self.missing, *self.misshapen, *self.unexpected) if matches(key)]
        self.loadable = {key: value for key, value in self.loadable.items() if not matches(key)}
        self.misshapen = {key: value for key, value in self.misshapen.items() if not matches(key)}
        self.missing, self.unexpected = (
            [key for key in each if not matches(key)] for each in (self.missing, self.unexpected)
        )
        known = any(map(matches, self.unwanted))
        self.unwanted += keys
        return bool(keys) or known


def fit_weights(model: nn.Module, saved: dict[str, Any]) -> Fit:
    current = {own_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
    if not saved.keys() & current.keys() and all(key.startswith("module.") for key in saved):  # Saved through DDP.
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    tied = {id(value): saved[key] for key, value in current.items() if key in saved and isinstance(value, Tensor)}
    unfilled = _unfilled_buffers(model)
    fit = Fit({key: saved[key] for key in unfilled if key in saved}, [], [], {})
    fit.unexpected = [key for key in saved if key not in current and key not in unfilled]
    for key, value in current.items():
        found = saved.get(key, tied.get(id(value)))  # safetensors holds tied weights under one name only.
        if key not in saved and found is None:
            fit.missing.append(key)
        elif isinstance(value, Tensor) and value.shape != (shape := getattr(found, "shape", ())):
            fit.misshapen[key] = f"{key} has shape {list(value.shape)}, and had {list(shape)}"
        else:
            fit.loadable[key] = found
    return fit


def _unfilled_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Those that the first forward pass fills."""
    return {
        own_name(f"{prefix}.{name}".lstrip(".")): (module, name)
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is None
    }


def load_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """The others stay as they are."""
    device = next((each.device for each in model.parameters()), None)
    for key, (module, name) in _unfilled_buffers(model).items():
        if key in weights:
            module._buffers[name] = torch.empty_like(weights[key], device=device)
    current = model.state_dict()
    state: Any = OrderedDict(
        (key, cut_like(weights[own_name(key)], value)) for key, value in current.items() if own_name(key) in weights
    )
    for key in state:  # Weights are copied into place, but extra state is taken as it comes.
        if key.endswith("_extra_state") and device is not None:
            state[key] = on_device(state[key], device)
    state._metadata = getattr(current, "_metadata", None)
    model.load_state_dict(state, strict=False)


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
