"""The step contract: finding the user's step, calling it, and reading what it returns."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from onward.config.lazy import Call, build, locate
from onward.config.nodes import is_lazy
from onward.data.batches import MicroBatch
from onward.data.seeds import Purpose, plant
from onward.errors import ConfigError
from onward.parallel.layout import Layout, Outcome, Scalar
from onward.train.callbacks import Hooks
from onward.train.context import Context
from onward.train.logbook import as_scalar
from onward.train.resume_check import ResumeCheck

_Function = Callable[[nn.Module, Any, Context], Any]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_IGNORED_LABEL = -100


class Step:
    def __init__(
        self,
        ctx: Context,
        get_batch: Callable[[Any, torch.device], Any],
        layout: Layout,
        hooks: Hooks,
        check: ResumeCheck,
    ) -> None:
        self._check = check
        self._ctx, self.get_batch, self._layout, self._hooks = ctx, get_batch, layout, hooks
        self._channels_last = ctx.config.trainer.memory_format == "channels_last"
        self._seed, self._dtype = ctx.config.trainer.seed, _DTYPES.get(ctx.config.trainer.precision)
        self.function = None if ctx.config.step is None else _users_function(ctx.config.step, ctx.model, ctx.device)
        self._training = _training_function(self.function, ctx.model)
        validation = _method("validation_step") if hasattr(ctx.model, "validation_step") else self._training
        self._evaluation = {
            "val": validation,
            "test": _method("test_step") if hasattr(ctx.model, "test_step") else validation,
        }

    def train(self, batch: MicroBatch, number: int) -> Outcome:
        fingerprint = self._check.fingerprint_if_wanted(number, batch.data)
        outcome, _ = self._call(self._training, batch, Purpose.FORWARD, number)
        loss, weight, scalars = outcome
        if loss is None:
            raise ConfigError("the step gave no loss; return a loss tensor, or a mapping with one under 'loss'")
        if not loss.requires_grad and float(weight):
            raise ConfigError(
                "the step's loss depends on no trainable parameter; do not detach it or compute it under no_grad"
            )
        if fingerprint is not None:
            self._check.note(number, fingerprint, scalars["loss"])
        # A loss that is not finite can have a finite gradient. All ranks learn of it through one that is not.
        if isinstance(value := scalars["loss"], float):
            return outcome if math.isfinite(value) or not weight else Outcome(loss * math.nan, weight, scalars)
        return Outcome(loss * torch.where(value.isfinite() | (weight == 0), 1.0, math.nan), weight, scalars)

    def evaluate(self, kind: str, batch: MicroBatch, number: int) -> tuple[Outcome, Any]:
        """Also returns what the step did."""
        function = self._evaluation[kind]
        outcome, output = self._layout.run(lambda: self._call(function, batch, Purpose.VALIDATION_FORWARD, number))
        return outcome._replace(loss=None), output

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._dtype is None else torch.autocast(self._ctx.device.type, self._dtype)

    def reseed(self, number: int, stage: int) -> None:
        """Or each stage would draw the same dropout masks as the first."""
        if stage:
            plant(self._seed, Purpose.FORWARD, number, stage)

    def _call(self, function: _Function, batch: MicroBatch, purpose: Purpose, number: int) -> tuple[Outcome, Any]:
        ctx = self._ctx
        plant(self._seed, purpose, number)
        data = self.get_batch(batch.data, ctx.device)
        if self._channels_last:
            data = tree_map_only(Tensor, _channels_last, data)
        logged = ctx._logbook.in_step = {}
        try:
            if self._dtype is None and not self._hooks.watch_iterations:
                output = function(ctx.model, data, ctx)
            else:
                self._hooks.fire_in_pass("on_before_forward", number, data)
                with self.autocast():
                    output = function(ctx.model, data, ctx)
                self._hooks.fire_in_pass("on_after_forward", number, data, output)
        finally:
            ctx._logbook.in_step = None
        outcome = _outcome(output, batch.samples, logged)
        return outcome if batch.counts else outcome._replace(weight=0.0), output


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _users_function(step: Any, model: nn.Module, device: torch.device) -> Any:
    if is_lazy(step) and inspect.isfunction((call := Call(step, "step")).target) and call.missing():
        step = {**step, "_partial_": True}  # It names the step itself, not a maker of one.
    function = build(locate(step, "step"), "step")
    if isinstance(function, type) or not callable(function):
        raise ConfigError(f"step is {function!r}; give a function step(model, batch) or step(model, batch, ctx)")
    if isinstance(function, nn.Module):
        if {each for each in function.parameters() if each.requires_grad} - set(model.parameters()):
            raise ConfigError("step has parameters, which would be neither trained nor saved; put them in the model")
        function.to(device)
    return function


def _training_function(function: Any, model: nn.Module) -> _Function:
    if function is None:
        return _method("training_step") if hasattr(model, "training_step") else _ModelsOwnLoss(model)
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    if "ctx" in signature.parameters and _binds(signature, 2, ctx=None):
        return lambda model, batch, ctx: function(model, batch, ctx=ctx)
    if _binds(signature, 2):
        return lambda model, batch, ctx: function(model, batch)
    if _binds(signature, 3):
        return function  # type: ignore[no-any-return]
    raise ConfigError(f"step takes {signature}; it must take (model, batch) or (model, batch, ctx)")


def _binds(signature: inspect.Signature, count: int, **named: None) -> bool:
    try:
        signature.bind(*[None] * count, **named)
    except TypeError:
        return False
    return True


def _method(name: str) -> _Function:
    return lambda model, batch, ctx: getattr(model, name)(batch, ctx.iteration)


class _ModelsOwnLoss:
    """Calls the model on the batch, as Hugging Face's and LiBai's models expect."""

    def __init__(self, model: nn.Module) -> None:
        hosted = [each for each in model.modules() if "PreTrainedModel" in _class_names(each)]
        self._counts_targets = bool(hosted)
        self._shifts = any(
            name.endswith(("ForCausalLM", "LMHeadModel")) for each in hosted[:1] for name in _class_names(each)
        )

    def __call__(self, model: nn.Module, batch: Any, ctx: Context) -> Any:
        if isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
        if not isinstance(output, Mapping):
            return getattr(output, "loss", output)
        values = dict(output)
        if values.get("loss") is None:
            losses = [value for key, value in values.items() if "loss" in str(key) and isinstance(value, Tensor)]
            values["loss"] = sum(losses) if losses else None
        if self._counts_targets:
            values = {key: value for key, value in values.items() if "loss" in key}
            labels = batch.get("labels") if isinstance(batch, Mapping) else None
            if isinstance(labels, Tensor) and not labels.is_floating_point():
                # A causal model predicts each token from those before it, so never the first.
                values["weight"] = ((labels[..., 1:] if self._shifts else labels) != _IGNORED_LABEL).sum()
        return values


def _class_names(value: object) -> list[str]:
    return [cls.__name__ for cls in type(value).__mro__]


def _outcome(output: Any, samples: int, scalars: dict[str, Scalar]) -> Outcome:
    if type(output) is Tensor and output.is_cpu and not output.ndim and type(value := output.item()) is float:
        scalars["loss"] = value
        return Outcome(output, float(samples), scalars)
    if isinstance(output, tuple) and len(output) == 2:
        if isinstance(output[0], Tensor) and not output[0].ndim and output[0].requires_grad:
            raise ConfigError(
                "the step gave a pair that begins with a loss, but a pair is read as (outputs, loss); "
                "return a mapping with the loss under 'loss'"
            )
        extras = output[0] if isinstance(output[0], Mapping) else {}
        output = {**extras, "loss": output[1]}
    elif not isinstance(output, Mapping):
        output = {"loss": output}
    for key, value in output.items():
        # A batch of one must not make a model's outputs look like numbers to log.
        number = key == "loss" or not getattr(value, "ndim", 0)
        if number and key not in ("weight", "iteration") and (scalar := as_scalar(value)) is not None:
            scalars[str(key)] = scalar
    loss = output.get("loss")
    if loss is not None and "loss" not in scalars:
        found = f"has shape {list(loss.shape)}" if hasattr(loss, "shape") else f"is a {type(loss).__name__}"
        raise ConfigError(f"the step's loss {found}; set config.step to a function that returns one number")
    weight = as_scalar(samples if output.get("weight") is None else output["weight"])
    if weight is None or (isinstance(weight, float) and not 0 <= weight < float("inf")):
        raise ConfigError(f"the step's weight is {output['weight']!r}; it must be one number, at least 0")
    if isinstance(weight, Tensor):
        weight = weight.float()
    return Outcome(loss if isinstance(loss, Tensor) else None, weight, scalars)
