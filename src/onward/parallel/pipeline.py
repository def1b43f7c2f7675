"""The layout of a pipeline, alone or with FSDP and tensor parallelism."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from onward.errors import ConfigError
from onward.parallel.buffers import SharedBuffers
from onward.parallel.layers import has_parameters, pipeline_list
from onward.parallel.layout import Outcome, Work
from onward.parallel.parcels import Message
from onward.parallel.schedules import Backward, Schedule
from onward.parallel.split import Split
from onward.parallel.stages import Pass, Stages
from onward.parallel.tensors import differ, in_buckets
from onward.parallel.weight_gradients import backward_without_weights
from onward.torch_private import reduce_fsdp_gradients

_SMALL_ELEMENTS = 4096
_LACKS_TERMS = (
    "in a pipeline the step cannot use the layers' weights, their hooks or their large activations; "
    "compute each such term in its layer's forward, and return it in a tuple or keep it in an attribute"
)
_LACKS_INPUTS = (
    "in a pipeline a layer's activations cannot skip ahead to a later stage, or go into a global, a list or dict or "
    "another object that layers share; let each layer return them in a tuple, after its output, for the next to pass on"
)
_CUTS_GRADIENT = "in a pipeline torch.autograd.grad cannot reach back through the layers; use ddp for this step"
_REFUSALS = (_CUTS_GRADIENT, _LACKS_TERMS, _LACKS_INPUTS)


class Pipeline(Split):
    """The layout in which each rank has one or two runs of the model's layers, and all that lies outside them."""

    _wants_check = True  # Of the loss, on every rank, in the next iteration's first micro-batch.
    _is_checking, _is_warming_up = False, True
    _lacks_terms = False  # As the last stage has found in a micro-batch that was not checked.

    def prepare(self, model: nn.Module, materialize: Callable[[nn.Module], None]) -> None:
        super().prepare(model, materialize)
        self._stages.watch()
        self._outer_buffers = SharedBuffers(model, self._stages.outer_modules(), self.world)
        self._kind = self.config.model_parallel.pipeline_schedule
        self._schedule = Schedule(self._kind, self._stages.own, self._groups, self.device)

    def _keep_own_layers(self, model: nn.Module) -> list[nn.Module]:
        given, keys = self.config.model_parallel, set(model.state_dict())
        name, layers = pipeline_list(model, given.pipeline_layers, given.pipeline_num_layers)
        self._stages = Stages(model, name, layers, self._groups, self.device)
        self.elsewhere = keys - set(model.state_dict())
        return [layer for layer in layers if has_parameters(layer)]

    def _outcome(self, work: Work, index: int) -> Outcome:
        """Run the step, and check that the last stage's loss, the only one trained on, lacks none of its terms."""
        outcome = work.forward(index)
        self._lacks_terms |= outcome.loss is not None and self._stages.lacks_terms(outcome.loss)
        if self._is_checking:
            self._check_together()
        return outcome

    def _check_together(self) -> None:
        """Refuse what any rank has found. A collective."""
        differs, *faults = self.world.agree(not self._stages.step_repeats, *self._faults())
        if differs:
            raise ConfigError(
                f"the {self._kind} schedule calls the step twice on a micro-batch, and it gave the layers another "
                "input the second time; keep its counters and generators in the model, or use the 1f1b schedule"
            )
        _refuse(faults)

    def _faults(self) -> tuple[bool, bool, bool]:
        """What this rank has found, in the order of `_REFUSALS`."""
        return self._stages.cuts_gradient, self._lacks_terms, self._stages.lacks_inputs

    def _make_passes(self, work: Work, loss_of: Callable[[int], Tensor | None], sums: Tensor) -> None:
        stages, schedule = self._stages, self._schedule

        def run(stage: int, index: int, received: Message, in_lockstep: bool = False) -> Pass:
            self._is_checking = in_lockstep and stage == stages.own[-1]
            step = functools.partial(loss_of if stage == stages.own[-1] else work.forward_on_copy, index)
            this = Pass(stage, in_lockstep, on_entry=functools.partial(work.reseed, index, stage))
            return stages.forward(this, received, functools.partial(self._without_others_weights, step))

        def forward(stage: int, index: int, received: Message) -> tuple[Message, Backward]:
            this = checked.pop(stage) if stage in checked else run(stage, index, received)
            return this.sent, functools.partial(self._backward_of, this, index == work.passes - 1)

        stages.begin_iteration()
        # Lockstep has no place in a schedule, so the first micro-batch's forward passes are made ahead of it.
        checked = {each: run(each, 0, Message(), in_lockstep=True) for each in stages.own if self._wants_check}
        schedule.run(work.passes, forward)
        self._outputs = None
        verdict = self.world.agree_later(stages.wants_check(), schedule.is_outgrown(), *self._faults())
        # Only the last stage runs the code after the layers, such as a BatchNorm in the head.
        self._outer_buffers.broadcast(self._groups.rank_of_stage(-1), self._groups.pipeline, self._bucket_bytes)
        self._share_outer_weights()
        summing = dist.all_reduce(sums, async_op=True)
        self._reduce_the_rest()
        summing.wait()
        self._wants_check, is_outgrown, *faults = verdict()
        _refuse(faults)
        if is_outgrown:
            schedule.grow()

    def end_warm_up(self) -> None:
        super().end_warm_up()
        self._is_warming_up = False

    def _share_outer_weights(self) -> None:
        """The code after the layers may write to a parameter, as when it clamps a temperature."""
        outer = [each.detach() for each in self._parameters.values() if each in self._everywhere]
        source, group = self._groups.rank_of_stage(-1), self._groups.pipeline
        small = (each for each in outer if each.numel() <= _SMALL_ELEMENTS)
        in_buckets(small, self._bucket_bytes, functools.partial(dist.broadcast, src=source, group=group))
        if self._is_warming_up and self.world.agree(differ(outer, group, self.device))[0]:
            raise ConfigError(
                "the model writes to a large parameter after its layers, which in a pipeline only the last stage "
                "does; make it a buffer, or write to it in on_after_update"
            )

    def _without_others_weights(self, step: Callable[[], Tensor | None]) -> Tensor | None:
        """Run the step, and explain its failure if it has met other stages' weights, which are on the meta device."""
        try:
            return step()
        except RuntimeError as error:
            if not re.search(r"\bmeta\b", str(error), re.IGNORECASE):
                raise
            self._lacks_terms = True
            if self._is_checking:
                self._check_together()  # The ranks that have no such error wait there.
            raise ConfigError(_LACKS_TERMS) from error

    def _backward_of(self, this: Pass, is_last: bool, received: Message) -> tuple[Message, Callable[[], None]]:
        """Make the backward pass. What the loss has not used gets no gradient, which is not the same as one of 0."""
        is_split = self._kind == "zero_bubble"
        self._before_backward(last=is_last or is_split)  # FSDP can put off its sum only if all passes are alike.
        pairs = zip(this.sent.tensors, received.tensors, strict=False)
        used = [
            (each, gradient.to(each.device)) for each, gradient in pairs if each is not None and gradient is not None
        ]
        outputs: list[Any] = [each for each, _ in used] if this.loss is None else [this.loss]
        gradients: list[Any] = [each for _, each in used] if this.loss is None else [None]
        finish: Callable[[], None] = _nothing
        if is_split:
            finish = functools.partial(self._finish_backward, this.stage, backward_without_weights(outputs, gradients))
        elif outputs:
            torch.autograd.backward(outputs, gradients)
        return Message([each.grad for each in this.leaves]), finish

    def _finish_backward(self, stage: int, to_weights: Callable[[], None]) -> None:
        to_weights()
        for layer in self._stages.layers_of(stage):
            if isinstance(layer, FSDPModule):
                reduce_fsdp_gradients(layer)


def _refuse(faults: list[bool]) -> None:
    if any(faults):
        raise ConfigError(_REFUSALS[faults.index(True)])


def _nothing() -> None:
    pass
