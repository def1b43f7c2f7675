"""Finding a model's layers, which are the units of sharding, of stages and of recomputation."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from onward.errors import ConfigError

TORCHS_OWN = frozenset(vars(nn.Module()))  # The attributes that every module has.


def _lists(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists of layers, with their names."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and sum(map(has_parameters, module)) > 1:
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _lists(child, f"{name}.{key}".lstrip("."))


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The layers of every list, if they can be called."""
    found = (layer for _, each in _lists(model) for layer in each.children() if has_parameters(layer))
    return [layer for layer in dict.fromkeys(found) if type(layer).forward is not nn.Module.forward]


def with_own_parameters(layers: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The layers that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [layer for layer in layers if all(everywhere[each] == count for each, count in uses(layer).items())]


def pipeline_list(model: nn.Module, name: str | None, length: int | None) -> tuple[str, Any]:
    """The list of layers to share out: the named one, or else the largest of that length."""
    modules = dict(model.named_modules())
    lists = dict(_lists(model))
    known = ", ".join(f"{key or 'the model itself'} ({len(each._modules)})" for key, each in lists.items()) or "none"
    if name is not None:
        lists = {name: modules[name]} if isinstance(modules.get(name), nn.ModuleList | nn.Sequential) else {}
    fitting = {key: each for key, each in lists.items() if length in (None, len(each._modules))}
    if not fitting:
        raise ConfigError(
            f"a pipeline cuts a ModuleList or Sequential, and none fits model_parallel.pipeline_layers={name} "
            f"and pipeline_num_layers={length}; the model has these: {known}"
        )
    return max(fitting.items(), key=lambda item: sum(each.numel() for each in item[1].parameters()))


def wrap_forward(layer: nn.Module, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Wrap its `forward`, and return how to undo that. It keeps its class and keys, and its hooks stay outside."""
    before = vars(layer).get("forward")
    layer.forward = wrap(layer.forward)
    return lambda: vars(layer).update(forward=before) if before else delattr(layer, "forward")
