"""A model's weights under its own key names, whatever wraps it."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.tree import on_device
from onward.device.strides import with_strides
from onward.shards import is_sharded, shard_like
from onward.torch_private import entry_of

# A form is a tensor's shape, dtype and strides, or None for a buffer that is not there. This has the form as built
# and the form now, of each weight that the run has given another, by key.
Reformed = Mapping[str, list[Any]]

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@functools.cache
def own_name(key: str) -> str:
    """The key without the part that `torch.compile` or a `checkpoint_wrapper` adds."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {own_name(key): value for key, value in model.state_dict().items()}


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters by name. A tied one is there under each of its names."""
    return {own_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}


@dataclass
class Fit:
    """How saved weights fit a model, by key."""

    loadable: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, str]  # With what is wrong.
    unwanted: list[str] = field(default_factory=list)
    forms: dict[str, Any] = field(default_factory=dict)  # That the run had given weights which are built as then.

    @property
    def left_out(self) -> set[str]:
        return {*self.missing, *self.unexpected, *self.misshapen, *self.unwanted}

    def leave_out(self, matches: Callable[[str], bool]) -> bool:
        """Leave out the keys that match, and return whether there were any."""
        keys = [key for key in (*self.loadable, *self.missing, *self.misshapen, *self.unexpected) if matches(key)]
        self.loadable = {key: value for key, value in self.loadable.items() if not matches(key)}
        self.misshapen = {key: value for key, value in self.misshapen.items() if not matches(key)}
        self.missing, self.unexpected = (
            [key for key in each if not matches(key)] for each in (self.missing, self.unexpected)
        )
        known = any(map(matches, self.unwanted))
        self.unwanted += keys
        return bool(keys) or known


def fit_weights(model: nn.Module, saved: dict[str, Any], reformed: Reformed | None = None) -> Fit:
    """Match saved weights to the model's. Another shape fits if the run gave it, or if the module loads any."""
    current = {own_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
    if not saved.keys() & current.keys() and all(key.startswith("module.") for key in saved):  # Saved through DDP.
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    tied = {id(value): saved[key] for key, value in current.items() if key in saved and isinstance(value, Tensor)}
    fit, built = Fit({}, [], [], {}), _forms_of(model)
    for key, (then, now) in (reformed or {}).items():
        if _holder(model, key) is not None and _built_alike(built.get(key), then):
            fit.forms[key] = now
    for key in [key for key in saved if key not in current]:
        if key in fit.forms or (key in built and built[key] is None):  # The forward pass makes this buffer.
            fit.loadable[key] = saved[key]
        else:
            fit.unexpected.append(key)
    for key, value in current.items():
        found = saved.get(key, tied.get(id(value)))  # safetensors holds tied weights under one name only.
        shape = getattr(found, "shape", ())
        if key not in saved and found is None and fit.forms.get(key, True) is not None:
            fit.missing.append(key)
        elif _has_other_shape(key, value, shape) and key not in fit.forms and not _resizes_itself(model, key, found):
            fit.misshapen[key] = f"{key} has shape {list(value.shape)}, and had {list(shape)}"
        else:
            fit.loadable[key] = found
    return fit


def _has_other_shape(key: str, value: Any, shape: Any) -> bool:
    """Whether the saved shape differs. Extra state does not count, as it depends on its module alone."""
    return isinstance(value, Tensor) and not key.endswith("_extra_state") and value.shape != shape


def _resizes_itself(model: nn.Module, key: str, saved: Any) -> bool:
    """Whether the module takes a buffer of another shape, as torch's observers for quantization do. A copy is asked."""
    module, name = _holder(model, key), key.rpartition(".")[2]
    if module is None or name not in module._buffers or not isinstance(saved, Tensor):
        return False
    try:
        twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})
        twin.load_state_dict({name: saved}, strict=False)
    except Exception:
        return False
    return bool(getattr(twin, name).shape == saved.shape)


def _holder(model: nn.Module, key: str) -> nn.Module | None:
    """The module that has this key's weight, or would have."""
    for part in key.split(".")[:-1]:
        if (child := entry_of(_unwrapped(model)._modules, part)) is None:
            return None
        model = child
    return _unwrapped(model)


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = next((module._modules[name] for name in _WRAPPERS if name in module._modules), None)
    return module if inner is None else _unwrapped(inner)


def _forms_of(model: nn.Module) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, each in (*module._parameters.items(), *module._buffers.items()):
            key = own_name(f"{prefix}.{name}".lstrip("."))
            if each is None and name in module._buffers:
                forms[key] = None
            elif each is not None and _has_form(each) and name not in module._non_persistent_buffers_set:
                forms[key] = [list(each.shape), each.dtype, list(each.stride())]
    return forms


def _has_form(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _built_alike(one: Any, other: Any) -> bool:
    """Whether two forms have one shape and dtype. Strides do not count: `trainer.memory_format` may have changed."""
    return one is other if one is None or other is None else bool(one[:2] == other[:2])


def _make_room(model: nn.Module, key: str, saved: Any, forms: Mapping[str, Any], device: torch.device | None) -> None:
    """Give the model's tensor the saved one's shape, and the dtype and strides that the run had given it."""
    module, name = _holder(model, key), key.rpartition(".")[2]
    if module is None:
        return
    own: Any = entry_of(module._parameters if name in module._parameters else module._buffers, name)
    if saved is None and key in forms:
        module._buffers[name] = None
    if not isinstance(saved, Tensor) or is_sharded(own) or nn.parameter.is_lazy(own):
        return
    if key not in forms and (name not in module._buffers or (own is not None and own.shape == saved.shape)):
        return
    dtype = saved.dtype if own is None or key in forms else own.dtype
    fresh = torch.empty_like(saved, dtype=dtype, device=device if own is None else own.device)
    if key in forms and forms[key][0] == list(saved.shape) and 0 not in forms[key][2]:
        fresh = with_strides(fresh, forms[key][2])
    if isinstance(own, nn.Parameter):
        own.data = fresh  # Optimizers keep hold of it.
    else:
        vars(module).pop(name, None)
        module.register_buffer(name, fresh)


def load_weights(model: nn.Module, weights: dict[str, Any], forms: Mapping[str, Any] | None = None) -> None:
    """Load these, and leave the others as they are. `forms` are a `Fit`'s."""
    if not weights:
        return
    device = next((each.device for each in model.parameters()), None)
    for key, saved in weights.items():
        _make_room(model, key, saved, forms or {}, device)
    current = model.state_dict()
    state: Any = OrderedDict(
        (key, shard_like(weights[own_name(key)], value)) for key, value in current.items() if own_name(key) in weights
    )
    for key in state:  # Weights are copied into place, but extra state is taken as it comes.
        if key.endswith("_extra_state") and device is not None:
            state[key] = on_device(state[key], device)
    if _is_torchs(model.load_state_dict):
        _copy_plain_weights(model, "", state)
    state._metadata = getattr(current, "_metadata", None)
    model.load_state_dict(state, strict=False)


def _copy_plain_weights(module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Load what torch would only copy, and take it out of `state`: torch looks at every key for each child module."""
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    if has_hooks or not _is_torchs(module._load_from_state_dict):
        return
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        saved = state.get(prefix + name)
        if own is not None and _has_form(own) and type(saved) is Tensor and saved.shape == own.shape:
            own.detach().copy_(state.pop(prefix + name).detach())
    for name, child in module._modules.items():
        if child is not None:
            _copy_plain_weights(child, f"{prefix}{name}.", state)


def _is_torchs(method: Any) -> bool:
    """Whether it is that of one of torch's basic modules, and no override or wrapper."""
    return (
        inspect.ismethod(method)
        and method.__module__.startswith("torch.nn.modules.")
        and not hasattr(method, "__wrapped__")
    )


class Switches:
    """What the run has changed in the model: frozen parameters, modules in eval mode, and weights' forms."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built, self._built_forms = self._read(), _forms_of(model)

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

    def state_dict(self) -> dict[str, dict[str, Any]]:
        new_parameters = parameters_of(self._model).keys() - self._built_forms.keys()  # These make it another model.
        reformed = {
            key: [self._built_forms.get(key), now]
            for key, now in _forms_of(self._model).items()
            if now != self._built_forms.get(key) and key not in new_parameters
        }
        return {"reformed": reformed} | {
            switch: {name: on for name, on in values.items() if on != self._as_built[switch].get(name)}
            for switch, values in self._read().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        for key, (then, now) in state.get("reformed", {}).items():
            if _built_alike(self._built_forms.get(key), now):  # A ready-made model comes changed.
                self._built_forms[key] = then
        for switch, holders in self._holders().items():
            for name in state[switch].keys() & holders.keys():
                setattr(holders[name], switch, state[switch][name])
                self._as_built[switch][name] = not state[switch][name]
