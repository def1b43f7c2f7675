"""Pipeline stages.

Every stage runs the user's whole step. The layers of other stages are stand-ins: the one before this
stage's layers gives what the previous stage sent, and the one after them sends and leaves the step. So
any model that passes a tensor through a list of layers works unchanged, without tracing.

`torch.distributed.pipelining` is not used for the sending, because its stages fix their shapes in a
trial pass: batches of different lengths would fail, and the step would run once too often.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.errors import ConfigError
from onward.parallel.groups import Groups
from onward.parallel.layers import with_own_parameters
from onward.parallel.outputs import HEADER_LENGTH, allocate, describe, shaped, tensors_of
from onward.parallel.shape import stage_lengths

_MADE_UP = "_onward_made_up"


class StageDone(GeneratorExit):
    """Leaves the step. As no `Exception`, it passes the user's handlers and counts as no error in a span."""


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, answer: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update(_answer=answer, _layer=layer.to("meta"))

    def __getattr__(self, name: str) -> Any:
        """The model's code may read a layer's settings."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_answer"]()


class Stage:
    def __init__(self, model: nn.Module, name: str, layers: Any, groups: Groups, device: torch.device) -> None:
        stages, self.number = groups.shape.stages, groups.stage
        if len(layers) < stages:
            raise ConfigError(
                f"{name or 'the model'} has {len(layers)} layers, fewer than the {stages} stages; "
                f"set model_parallel.pipeline_parallel_size to at most {len(layers)}"
            )
        if len(with_own_parameters(list(layers), model)) < len(layers):
            raise ConfigError(f"a layer of {name or 'the model'} has a tied weight; move that layer out of the list")
        lengths = stage_lengths(len(layers), stages)
        self._own = range(sum(lengths[: self.number]), sum(lengths[: self.number + 1]))
        self._name, self._layers, self._groups, self._device = name, layers, groups, device
        self.is_last = self.number == stages - 1
        self.on_entry: Callable[[], None] | None = None  # Set while a schedule runs.
        self._flights: deque[tuple[list[Tensor], list[Tensor]]] = deque()  # What came in and went out.
        self._sends: list[Any] = []
        self._came: Any = None
        self._leaves: list[Tensor] = []  # As received; their gradients go back to the previous stage.
        self._previous: Any = None
        self._called = self._checked = False
        self._model = model
        for index, key in enumerate(list(layers._modules)):
            if index not in self._own:
                layers._modules[key] = _StandIn(layers[index], lambda index=index: self._answer(index))  # type: ignore[misc]

    def watch(self) -> None:
        """Once the layers have their other hooks, so that these see what the model's own code sees."""
        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(
                lambda _, args, kwargs, index=index: self._enter(index, args, kwargs), with_kwargs=True, prepend=True
            )
            layer.register_forward_hook(lambda _, args, output, index=index: self._leave(index, output))

    def _enter(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if index == 0:
            if self.on_entry is not None and self._called:
                raise ConfigError("in a pipeline the step must call the model once; join its inputs into one batch")
            self._called, self._came = True, self._receive() if self.number else None
        elif not any(tensors_of(self._previous)[0] is each for each in (*args, *kwargs.values())):
            raise ConfigError(
                f"in a pipeline each layer of {self._name or 'the model'} must be given the output of the one before "
                f"as it is, and layer {index} is not; move what happens between them into the layers"
            )
        if index == self._own.start and self.on_entry is not None:
            self.on_entry()

    def _leave(self, index: int, output: Any) -> None:
        self._previous = output if index < len(self._layers) - 1 else None
        if index != self._own[-1]:
            return
        if not self.is_last:
            self._send(output)
        if self.on_entry is None:  # Outside a schedule, every stage goes on with the last layer's true output.
            self._came = self._share(output)
            self.drain()
            return
        self._flights.append((tensors_of(self._came), tensors_of(output)))
        if not self.is_last:
            raise StageDone

    def _answer(self, index: int) -> Any:
        if index in (self._own.start - 1, len(self._layers) - 1):
            return self._came
        return shaped(self._came, [_made_up(each) for each in tensors_of(self._came)])

    def _send(self, output: Any) -> None:
        groups = self._groups
        header = torch.tensor(describe(output), dtype=torch.int64, device="cpu")
        self._sends.append(dist.isend(header, groups.next_rank, groups.headers))
        for tensor in tensors_of(output):
            self._sends.append(dist.isend(tensor.detach().contiguous(), groups.next_rank, groups.forward))

    def _receive(self) -> Any:
        groups, header = self._groups, torch.empty(HEADER_LENGTH, dtype=torch.int64, device="cpu")
        dist.recv(header, groups.previous_rank, groups.headers)
        output = allocate(header.tolist(), self._device)
        for tensor in tensors_of(output):
            dist.recv(tensor.detach(), groups.previous_rank, groups.forward)
        self._leaves = tensors_of(output)
        # Copies, since a layer may work in place.
        return shaped(output, [each.clone() if each.requires_grad else each for each in self._leaves])

    def _share(self, output: Any) -> Any:
        groups = self._groups
        header = torch.tensor(describe(output), dtype=torch.int64, device="cpu")
        dist.broadcast(header, groups.last_rank, groups.headers)
        shared = (
            shaped(output, [each.detach().contiguous() for each in tensors_of(output)])
            if self.is_last
            else allocate(header.tolist(), self._device)
        )
        for tensor in tensors_of(shared):
            dist.broadcast(tensor.detach(), groups.last_rank, groups.forward)
        return shared

    def forward(self, run: Callable[[], Tensor | None]) -> Tensor | None:
        """Only the last stage gets a loss."""
        self._called, self._leaves, waiting = False, [], len(self._flights)
        try:
            loss = run()
        except StageDone:
            loss = None
        if len(self._flights) == waiting:
            raise ConfigError(f"in a pipeline the step must call the model, with every layer of {self._name or 'it'}")
        if loss is not None and not self._checked:
            self._checked = True
            self._check_sources(loss, self._flights[-1][1])
        self._flights[-1] = (self._leaves, self._flights[-1][1])
        self._came = self._previous = None
        return loss

    def _check_sources(self, loss: Tensor, last_output: list[Tensor]) -> None:
        """A term that reaches the layers in another way would lack what the other stages' layers add to it."""
        seen, todo = {None, *(each.grad_fn for each in last_output)}, list[Any]([loss.grad_fn])
        outside = set(self._model.parameters()) - set(self._layers.parameters())
        while todo:
            if (node := todo.pop()) not in seen:
                seen.add(node)
                todo += [each for each, _ in node.next_functions]
                source = getattr(node, "variable", None)
                if hasattr(source, _MADE_UP) or (isinstance(source, nn.Parameter) and source not in outside):
                    raise ConfigError(
                        "in a pipeline the loss may use the layers only through the last one's output, and this one "
                        "uses their weights or an earlier output; pass such terms on from layer to layer in a tuple"
                    )

    def backward(self, loss: Tensor | None) -> None:
        """Of the oldest micro-batch in flight."""
        groups, (came, went) = self._groups, self._flights.popleft()
        if loss is not None:
            loss.backward()
        elif went := [each for each in went if each.requires_grad]:
            gradients = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in went]
            for gradient in gradients:
                dist.recv(gradient, groups.next_rank, groups.backward)
            torch.autograd.backward(went, gradients)
        for leaf in came:
            if leaf.requires_grad:
                gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.contiguous()
                self._sends.append(dist.isend(gradient, groups.previous_rank, groups.backward))

    def outer_buffers(self) -> list[Tensor]:
        inner = set(self._layers.buffers())
        return [each for each in self._model.buffers() if each not in inner]

    def drain(self) -> None:
        sends, self._sends = self._sends, []
        for each in sends:
            each.wait()


def schedule(kind: str, stage: int, stages: int, count: int) -> list[bool]:
    """A stage's passes in order; True is a forward one."""
    ahead = count if kind == "gpipe" else min(stages - stage - 1, count)
    return [True] * ahead + [True, False] * (count - ahead) + [False] * ahead


def _made_up(like: Tensor) -> Tensor:
    """For another stage's layer. Code that uses it after all is found out, or at least gets no plausible numbers."""
    tensor = torch.full_like(like, torch.nan if like.is_floating_point() else 0, requires_grad=like.requires_grad)
    setattr(tensor, _MADE_UP, True)
    return tensor
