"""A rank's stages of a pipeline.

Every stage runs the user's whole step. The layers of other stages are stand-ins: those before the stage's own give
what the previous stage has sent, and after its own it leaves the step. So any model that passes a tensor through a
list of layers works unchanged, without tracing.

Outside a schedule the ranks go *in lockstep*: each stage's results are broadcast in turn, so that the step runs to its
end on every rank. That is how a model is evaluated, and how its loss is checked.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onward.errors import ConfigError
from onward.parallel.activations import share_type
from onward.parallel.graphs import nodes_behind
from onward.parallel.groups import Groups
from onward.parallel.layers import with_own_parameters
from onward.parallel.outputs import Attributes, Result, is_made_up, main_tensor, pack, tensors_in, unpack
from onward.parallel.parcels import Message, broadcast
from onward.parallel.reach import ReachWatch
from onward.parallel.recomputation import copy_attributes, installed
from onward.parallel.shape import stage_lengths
from onward.parallel.stand_ins import HOOK_KINDS, emptied, resting
from onward.torch_private import autograd_node_number, next_autograd_node_number


class StageDone(GeneratorExit):
    """The signal to leave the step. Not being an `Exception`, it passes the user's handlers and fails no span."""


@dataclass
class Pass:
    """A stage's forward pass over one micro-batch of training."""

    stage: int
    in_lockstep: bool
    on_entry: Callable[[], None]  # Called before the stage's first layer.
    has_called_model: bool = False
    leaves: list[Tensor] = field(default_factory=list)  # As received; their gradients go back to the previous stage.
    sent: Message = field(default_factory=Message)
    loss: Tensor | None = None  # Only the last stage has one, and none for a micro-batch that the step passes over.


class Stages:
    """This rank's layers of a pipeline, which are one stage or two, and the stand-ins for the others."""

    def __init__(self, model: nn.Module, name: str, layers: Any, groups: Groups, device: torch.device) -> None:
        shape = groups.shape
        _check_layers(model, name, layers, shape.stages, shape.stages_per_rank)
        lengths = stage_lengths(len(layers), shape.all_stages)
        self._ranges = [range(sum(lengths[:stage]), sum(lengths[: stage + 1])) for stage in range(len(lengths))]
        self._stage_of = [stage for stage, indices in enumerate(self._ranges) for _ in indices]
        self.own, self._last = list(range(groups.stage, shape.all_stages, shape.stages)), shape.all_stages - 1
        self._model, self._name, self._layers, self._groups, self._device = model, name, layers, groups, device
        self._share_type = share_type(groups.tensor_mesh) if shape.tensor > 1 else Tensor
        self._pass: Pass | None = None  # None outside training.
        self._results: list[Result] = []  # Of the layers from the first on, as far as this pass knows them.
        self._previous: Any = None
        self._entered = -1  # The latest layer.
        self._first_node = 0  # Autograd's next number, when the current layer was entered.
        self._broadcasts = 0  # In lockstep: how many stages have given their results.
        self._hook_counts: dict[int, int] = {}  # By layer, at its latest pass.
        self._checked_with: int | None = None  # So many hooks.
        self._nodes: dict[int, range] = {}  # By layer, the numbers that autograd has given to its operations.
        self._inputs: dict[int, dict[int | str, Tensor]] = {}  # By layer, in the first of two stages' checked passes.
        self.step_repeats = True  # Whether it has given the layers the same input in both stages' checked passes.
        self.lacks_inputs = False  # Whether a layer's result is meant for a later layer, and does not travel to it.
        self.cuts_gradient = False  # Whether the step has asked for a gradient that leads through other stages.
        self._watching = contextlib.ExitStack()  # Holds the hooks that find that out, for one pass.
        self._given: tuple[Any, list[Tensor]] = (), []  # The current layer's arguments, and their tensors at its call.
        self._reach = {each: ReachWatch(list(layers), self._ranges[each].stop) for each in self.own}
        uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        for index, key in enumerate(list(layers._modules)):
            if self._stage_of[index] not in self.own:
                layers._modules[key] = emptied(layers[index], uses, functools.partial(self._answer, index))

    def watch(self) -> None:
        """Hook into the layers. Call it once they have their other hooks, to see what the model's own code sees."""
        self._attributes = {index: Attributes(self._layers[index]) for each in self.own for index in self._ranges[each]}
        self._outer_parameters = set(self._model.parameters()) - set(self._layers.parameters())
        self._older_hooks = {key for layer in self._layers for kind in HOOK_KINDS for key in getattr(layer, kind)}
        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(
                lambda _, args, kwargs, index=index: self._enter(index, args, kwargs), with_kwargs=True, prepend=True
            )
            layer.register_forward_hook(lambda _, args, output, index=index: self._leave(index, output))

    def layers_of(self, stage: int) -> list[nn.Module]:
        return [self._layers[index] for index in self._ranges[stage]]

    def outer_modules(self) -> list[tuple[str, nn.Module]]:
        """The modules that every stage has, with their names."""
        inner = set(self._layers.modules())
        return [(name, each) for name, each in self._model.named_modules() if each not in inner]

    def begin_iteration(self) -> None:
        """Give the first of two stages its own outer modules, so that their state advances once a micro-batch."""
        outer = [each for _, each in self.outer_modules()] if len(self.own) > 1 else []
        self._outer_of_first = {
            module: attributes | {"_parameters": module._parameters}
            for module, attributes in copy_attributes(outer).items()
        }

    def forward(self, this: Pass, received: Message, step: Callable[[], Tensor | None]) -> Pass:
        """Run the step for one of this rank's stages."""
        self._pass = this
        if received.header is not None:
            self._take(received)
        if this.stage == self.own[0]:
            self._broadcasts = 0
        try:
            with self._watching, installed(self._attributes_for(this)):
                loss = step()
        except StageDone:
            loss = None
        finally:
            self._pass, self._results, self._previous = None, [], None
        if this.sent.header is None and (loss is not None or this.has_called_model):
            raise ConfigError(f"in a pipeline the step must call the model, with every layer of {self._name or 'it'}")
        this.loss = loss if this.stage == self._last else None
        return this

    def _attributes_for(self, this: Pass) -> dict[nn.Module, dict[str, Any]]:
        """What keeps a rank's two stages apart."""
        if this.stage == self.own[0]:
            return self._outer_of_first
        if this.in_lockstep:  # The first stage's layers run again, without a trace, for the check to see their hooks.
            return copy_attributes([each for layer in self.layers_of(self.own[0]) for each in layer.modules()])
        attributes: dict[nn.Module, dict[str, Any]] = {}
        for index in self._ranges[self.own[0]]:
            attributes |= resting(self._layers[index], self._older_hooks, functools.partial(self._answer, index))
        return attributes

    def _is_computed(self, stage: int) -> bool:
        """Whether the results of that stage's layers come from this pass."""
        return stage in self.own if self._pass is None else stage == self._pass.stage

    def _runs_again(self, stage: int) -> bool:
        return self._pass is not None and self._pass.in_lockstep and stage == self.own[0] != self._pass.stage

    def _enter(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        this, stage = self._pass, self._stage_of[index]
        if index == 0:
            self._enter_list()
            if this is not None and this.stage == self._last:
                self._watch_gradients(tensors_in((args, kwargs)))
        elif index != self._entered + 1:
            raise ConfigError(
                f"in a pipeline the model must call each layer of {self._name or 'it'} once and in order, and it has "
                f"gone from layer {self._entered} to {index}; let a layer that is to be skipped return its input"
            )
        elif not any(main_tensor(self._previous) is each for each in (*args, *kwargs.values())):
            raise ConfigError(
                f"in a pipeline each layer of {self._name or 'the model'} must be given the output of the one before "
                f"as it is, and layer {index} is not; move what happens between them into the layers"
            )
        self._entered = index
        if this is not None and this.in_lockstep and len(self.own) > 1 and (index == 0 or stage == self.own[0]):
            args, kwargs = self._as_in_first_stage(index, this, args, kwargs)
        if self._is_computed(stage):
            inputs = tensors_in((args, kwargs))
            if this is not None:
                if index == self._ranges[stage].start:
                    this.on_entry()
                    self._reach[stage].begin(inputs, is_checked=this.in_lockstep)
                self._hook_counts[index] = self._attributes[index].count_hooks()
            self._attributes[index].before_call()
            self._given = (args, kwargs), inputs
            self.lacks_inputs |= any(map(is_made_up, inputs))
        self._first_node = next_autograd_node_number()
        return args, kwargs

    def _enter_list(self) -> None:
        this = self._pass
        if this is None:
            self._broadcasts, self._results = 0, []
        elif this.has_called_model:
            raise ConfigError("in a pipeline the step must call the model once; join its inputs into one batch")
        else:
            this.has_called_model = True
        if this is None or this.in_lockstep:
            self._take_broadcasts()

    def _watch_gradients(self, inputs: list[Tensor]) -> None:
        """The first layer's inputs, and their sources, get a gradient during the step only from `autograd.grad`."""

        def note(gradient: Tensor) -> None:
            self.cuts_gradient = True

        sources = (getattr(node, "variable", None) for node in nodes_behind(inputs))
        for each in (*inputs, *sources):
            if each is not None and each.requires_grad:
                self._watching.callback(each.register_hook(note).remove)

    def _as_in_first_stage(self, index: int, this: Pass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note a layer's input for the first of two stages. For the second, put it in place of what is made up."""
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        if this.stage == self.own[0]:
            self._inputs[index] = {key: each.clone() for key, each in given.items() if isinstance(each, Tensor)}
            return args, kwargs
        noted = self._inputs.pop(index)
        if index == 0:
            self.step_repeats = all(_alike(each, given.get(key)) for key, each in noted.items())
        given |= {key: each for key, each in noted.items() if is_made_up(given.get(key))}
        return tuple(given.pop(place) for place in range(len(args))), given

    def _leave(self, index: int, output: Any) -> Any:
        stage, is_last_layer = self._stage_of[index], index == len(self._layers) - 1
        is_computed, runs_again = self._is_computed(stage), self._runs_again(stage)
        if (is_computed or runs_again) and stage != self._last:
            self._nodes[index] = range(self._first_node, next_autograd_node_number())
        if runs_again:
            output = self._answer(index)
        self._previous = None if is_last_layer else output
        if is_computed:
            self._check_arguments(stage)
            self._results.append(Result(output, self._attributes[index].after_call(self._device)))
            if index == self._ranges[stage][-1]:
                self.lacks_inputs |= self._reach[stage].finds_activation(main_tensor(output))
                self._hand_on(stage)
        if is_last_layer:
            self._results = []
        return output

    def _check_arguments(self, stage: int) -> None:
        """Note whether a layer has left an activation in a container that it was given, which stays in its stage."""
        (arguments, before), self._given = self._given, ((), [])
        known = set(map(id, before))
        if stage != self._last:
            left = (each for each in tensors_in(arguments) if id(each) not in known)
            self.lacks_inputs |= any(each.is_floating_point() or each.is_complex() for each in left)

    def _hand_on(self, stage: int) -> None:
        """Pack the results, after a stage's last layer."""
        this, sent = self._pass, pack(self._results)
        if this is None or this.in_lockstep:
            broadcast(sent, stage, self._groups, self._device)
            self._broadcasts += 1
        if this is not None:
            this.sent = sent
            if stage != (self.own[-1] if this.in_lockstep else self._last):
                raise StageDone
        if this is None or this.in_lockstep:
            self._take_broadcasts()

    def _take_broadcasts(self) -> None:
        """Take the results of the stages up to this rank's next one, or to the end."""
        while self._broadcasts <= self._last and self._broadcasts not in self.own:
            self._take(broadcast(None, self._broadcasts, self._groups, self._device))
            self._broadcasts += 1

    def _take(self, received: Message) -> None:
        self._results, leaves = unpack(received, self._device, self._share_type)
        if self._pass is not None and self._pass.sent.header is None:
            self._pass.leaves = leaves

    def _answer(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        output, attributes = self._results[index]
        for (name, key), value in attributes.items():
            vars(self._layers[index].get_submodule(name))[key] = value
        return output

    def wants_check(self) -> bool:
        """Whether to check the loss: at first, and after a new hook, by which it might take the layers' results."""
        return self._checked_with is None or sum(self._hook_counts.values()) > self._checked_with

    def lacks_terms(self, loss: Tensor) -> bool:
        """Whether the loss reaches the layers in another way than through what travels between the stages."""
        this = self._pass
        if this is None or this.sent.header is None:
            return False
        if this.in_lockstep:
            self._checked_with = sum(self._hook_counts.values())
        if loss.is_meta:
            return True
        for node in nodes_behind([loss], ends=this.sent.tensors):
            source = getattr(node, "variable", None)
            if is_made_up(source) or (isinstance(source, nn.Parameter) and source not in self._outer_parameters):
                return True
            if any(autograd_node_number(node) in each for each in self._nodes.values()):
                return True  # From a part of a layer that has no weights, or frozen ones.
        return False


def _check_layers(model: nn.Module, name: str, layers: Any, ranks: int, stages_per_rank: int) -> None:
    count, stages = len(layers), ranks * stages_per_rank
    if count < stages:
        remedy = f"set model_parallel.pipeline_parallel_size to at most {count}"
        if stages_per_rank > 1:
            remedy = "set model_parallel.pipeline_schedule=1f1b" + ("" if count >= ranks else f", and {remedy}")
        each = f", {stages_per_rank} on each rank" if stages_per_rank > 1 else ""
        raise ConfigError(f"{name or 'the model'} has {count} layers, fewer than the {stages} stages{each}; {remedy}")
    if len(with_own_parameters(list(layers), model)) < count:
        raise ConfigError(f"a layer of {name or 'the model'} has a tied weight; move that layer out of the list")


def _alike(one: Tensor, other: Any) -> bool:
    """Whether they are equal, as far as a GPU's kernels repeat. This waits for the device."""
    if not isinstance(other, Tensor) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return one.layout != torch.strided or torch.allclose(one, other, rtol=1e-2, atol=1e-4, equal_nan=True)
