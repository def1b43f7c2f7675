"""Cutting a model's tensors among ranks: tensor parallelism, and FSDP."""

import contextlib
import copy
import fnmatch
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

from onward.errors import ConfigError
from onward.parallel.layers import with_own_parameters, wrap_forward
from onward.parallel.shape import divisors

_MANAGED = "_is_fsdp_managed_module"
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def planned_modules(model: nn.Module, plan: Mapping[str, Any], size: int) -> dict[nn.Module, ParallelStyle]:
    modules, planned = dict(model.named_modules()), {}
    for pattern, style in plan.items():
        names = [name for name in modules if _matches(name, str(pattern))]
        if not names:
            some = [name for name, each in modules.items() if isinstance(each, nn.Linear | nn.Embedding)][:6]
            raise ConfigError(f"model_parallel.tensor_plan: {pattern} names no module; there are {', '.join(some)}")
        if not isinstance(style, ParallelStyle) and str(style) not in _STYLES:
            raise ConfigError(
                f"model_parallel.tensor_plan: {pattern} is {style!r}; choose from {', '.join(_STYLES)}, "
                "or give one of torch's ParallelStyle"
            )
        for name in names:
            if isinstance(style, str):
                _check_cut(name, modules[name], style, size)
            planned[modules[name]] = _STYLES[style]() if isinstance(style, str) else copy.copy(style)
    alone = with_own_parameters(list(planned), model)
    if tied := [name for name, each in modules.items() if each in planned and each not in alone]:
        raise ConfigError(f"{tied[0]} has a tied weight, which cutting would untie; take it out of the tensor_plan")
    return planned


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _check_cut(name: str, module: nn.Module, style: str, size: int) -> None:
    if not isinstance(module, nn.Linear | nn.Embedding):
        raise ConfigError(
            f"{style} cuts a Linear or an Embedding, and {name} is a {type(module).__name__}; name its parts"
        )
    outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else module.weight.shape[::-1]
    length = outputs if style.startswith("colwise") else inputs
    if length % size:
        raise ConfigError(
            f"{name} is {length} wide, which model_parallel.tensor_parallel_size={size} does not divide; "
            f"use one of {divisors(length)}"
        )


def cut_tensors(module: nn.Module, planned: dict[nn.Module, ParallelStyle], mesh: DeviceMesh) -> None:
    """Those of `planned` that lie in the module, which are then taken off it."""
    for part in [each for each in module.modules() if each in planned]:
        frozen = [name for name, each in part.named_parameters() if not each.requires_grad]
        parallelize_module(part, mesh, planned.pop(part), src_data_rank=None)
        for name in frozen:
            part.get_parameter(name).requires_grad_(False)


def shard(module: nn.Module, mesh: DeviceMesh, *, root: bool, gathered_as: torch.dtype | None = None) -> None:
    """Whatever type the weights are gathered in, they are kept in their own, and gradients are summed in float32."""
    scalars = {each for each in module.parameters() if not each.ndim}  # FSDP cannot cut these.
    for each in module.parameters():
        if type(each) is nn.Parameter and not each.is_contiguous():  # FSDP refuses channels_last.
            each.data = each.data.contiguous()
    if gathered_as is not None:
        wrap_forward(module, functools.partial(_with_autocast, mesh.device_type, gathered_as))
    policy = MixedPrecisionPolicy(gathered_as, torch.float32 if gathered_as else None, cast_forward_inputs=False)
    fully_shard(module, mesh=mesh, ignored_params=scalars or None, reshard_after_forward=not root, mp_policy=policy)


def _with_autocast(device_type: str, dtype: torch.dtype, forward: Any) -> Any:
    """A callback may call the model without autocast, and must not meet the narrow weights' type."""

    def widened(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return forward(*args, **kwargs)
        with torch.autocast(device_type, dtype):
            output = forward(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda each: each.float() if each.dtype == dtype else each, output)

    return widened


@contextlib.contextmanager
def unsharded(model: nn.Module, slots: list[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """The model has whole copies of its sharded parameters meanwhile, and none of FSDP's hooks."""
    with contextlib.ExitStack() as undo, torch.no_grad():
        whole: dict[int, nn.Parameter] = {}
        for module, name, sharded in slots:
            if id(sharded) not in whole:
                whole[id(sharded)] = nn.Parameter(sharded.full_tensor(), sharded.requires_grad)
            undo.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = whole[id(sharded)]
        for module in model.modules():
            if vars(module).get(_MANAGED):  # Seeing it, Hugging Face's `generate` would wait for the other ranks.
                undo.callback(setattr, module, _MANAGED, True)
                setattr(module, _MANAGED, False)
            for kind in ("_forward_pre_hooks", "_forward_hooks"):
                undo.callback(setattr, module, kind, hooks := getattr(module, kind))
                setattr(module, kind, type(hooks)({key: hook for key, hook in hooks.items() if not _is_of_fsdp(hook)}))
        yield


def _is_of_fsdp(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")
