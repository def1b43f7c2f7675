"""Layouts in which no rank has the whole model: FSDP, tensor and pipeline parallelism, alone or together."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from onward.errors import ConfigError
from onward.parallel.layers import has_parameters, layers_of, pipeline_list, with_own_parameters, wrap_forward
from onward.parallel.layout import Scalar, Weighing, Work, backward, correction
from onward.parallel.many import Caller, ManyRanks
from onward.parallel.pipeline import Stage, schedule
from onward.parallel.sharding import cut_tensors, planned_modules, shard, unsharded
from onward.parallel.tensors import global_norm, in_buckets
from onward.shards import is_cut, is_split, mark_split

_T = TypeVar("_T")


class Split(ManyRanks):
    _stage: Stage | None = None

    def prepare(self, model: nn.Module, materialize: Callable[[nn.Module], None]) -> None:
        if any(map(is_cut, model.parameters())) or is_split(model):
            raise ConfigError("the model has been cut among ranks already; give a LazyCall, so that it is built anew")
        shape, given, groups = self.shape, self.config.model_parallel, self._groups
        self._model = model
        self._check_embeddings(model)
        self._start_alike(model)
        self._wrap_layers(model)
        for module in model.modules():
            if getattr(module, "inplace", False) is True:  # It would overwrite what carries a hook of FSDP or DTensor.
                vars(module)["inplace"] = False
        planned = planned_modules(model, given.tensor_plan, shape.tensor) if shape.tensor > 1 else {}
        layers = with_own_parameters(layers_of(model), model)
        self._names = [name for name, _ in model.named_parameters()]  # Of all stages.
        if shape.stages > 1:
            layers = self._keep_own_stage(model)
        mark_split(model)
        self._caller = Caller(model)
        for part in (*layers, model):  # One at a time, so that a model from the meta device is never whole.
            self._settle(part, materialize)
            if planned:
                cut_tensors(part, planned, groups.tensor_mesh)
            if self.config.trainer.compile and (part is not model or not layers):
                wrap_forward(part, functools.partial(torch.compile, **self.config.trainer._compile_arguments))
            if shape.shards > 1 and part is not model:
                shard(part, groups.shard_mesh, root=False, gathered_as=self._gathered_dtype(part))
        if shape.shards > 1 and shape.stages == 1:  # A stage leaves the step half way, which FSDP's root must not see.
            shard(self._caller, groups.shard_mesh, root=True)
        self._sharded = [each for each in self._caller.modules() if isinstance(each, FSDPModule)]
        self._parameters = dict(model.named_parameters())
        self._slots = [
            (module, name, each)
            for module in model.modules()
            for name, each in module._parameters.items()
            if is_cut(each)
        ]
        self._everywhere = set(model.parameters()) - {each for layer in layers for each in layer.parameters()}
        self._outputs: list[Any] | None = None
        self._calls: list[int] = []  # Of sharded layers, in this iteration.
        for index, layer in enumerate(layers if shape.shards > 1 and shape.stages == 1 else ()):
            layer.register_forward_pre_hook(functools.partial(self._note_call, index))
        model.register_forward_hook(self._note_output)
        if self._stage is not None:
            self._stage.watch()

    def _gathered_dtype(self, layer: nn.Module) -> torch.dtype | None:
        """bf16 halves the traffic between GPUs. BatchNorm's kernels need a weight of their statistics' type."""
        if self.config.model_parallel.gather_in_fp32 or self.config.trainer.precision != "bf16" or self._on_cpu:
            return None
        has_statistics = any(getattr(each, "track_running_stats", False) for each in layer.modules())
        in_fp32 = all(each.dtype == torch.float32 for each in layer.parameters())
        return torch.bfloat16 if in_fp32 and not has_statistics else None

    def _keep_own_stage(self, model: nn.Module) -> list[nn.Module]:
        given, keys = self.config.model_parallel, set(model.state_dict())
        name, layers = pipeline_list(model, given.pipeline_layers, given.pipeline_num_layers)
        self._stage = Stage(model, name, layers, self._groups, self.device)
        self.elsewhere = keys - set(model.state_dict())
        return [layer for layer in layers if has_parameters(layer)]

    def _note_call(self, index: int, layer: nn.Module, inputs: Any) -> None:
        if self._outputs is not None:
            self._calls.append(index)

    def _compare_calls(self) -> Callable[[], None]:
        """Other layers of the same size would pair up in FSDP's collectives. Returns how to wait for the check."""
        mark, self._calls = hash(tuple(self._calls)), []
        bits = [bool(mark >> place & 1) for place in range(24)]
        # Where ranks differ in a bit, both it and its opposite come back raised.
        answer = self.world.agree_later(*bits, *(not bit for bit in bits))

        def check() -> None:
            if sum(answer()) != len(bits):
                raise ConfigError("the ranks have called different layers, which FSDP cannot follow; use ddp")

        return check

    def _note_output(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if self._outputs is not None:
            self._outputs.append(output)

    def run(self, action: Callable[[], _T]) -> _T:
        results: list[_T] = []
        self._caller(lambda: results.append(action()))
        if isinstance(self._caller, FSDPModule):
            self._caller.reshard()
        return results[0]

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        if self.shape.stages * self.shape.tensor > 1:
            return contextlib.nullcontext()
        return unsharded(self._model, self._slots)

    def accumulate(self, work: Work) -> Weighing:
        if self.shape.shards == 1:
            self._share_buffers()
        expected: list[Scalar] = []  # Known once the first micro-batch has been through the step.
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)  # The weights, and what was expected.

        def loss_of(index: int) -> Tensor:
            self._outputs = []
            outcome = work.forward(index)
            outputs, self._outputs = self._outputs, None
            if not expected:
                expected.append(self._expected_weight(work, outcome.weight))
                sums[1] += expected[0] * (self.speaks and self.data_rank == 0)
            sums[0] += outcome.weight * self.speaks
            loss = self._share_of(outcome, expected[0], work)
            return _nothing(outputs, outcome.loss) if loss is None else loss

        def forward(index: int) -> Any:
            return self._caller(functools.partial(loss_of, index))

        if self._stage is None:
            self._pass_in_turn(work, forward, sums)
        else:
            self._pass_as_stage(self._stage, work, forward, sums)
        return correction(sums[1], sums[0])

    def _pass_in_turn(self, work: Work, forward: Callable[[int], Tensor], sums: Tensor) -> None:
        """Afterwards the gradients and `sums` are those of all ranks."""
        for index in range(work.passes - 1):
            loss = forward(index)
            self._before_backward(last=False)
            backward(loss)
        loss = forward(work.passes - 1)
        summing = dist.all_reduce(sums, async_op=True)  # While the last backward pass runs.
        check_calls = self._compare_calls() if self.shape.shards > 1 else lambda: None
        self._before_backward(last=True)
        backward(loss)
        self._reduce_the_rest()
        summing.wait()
        check_calls()

    def _pass_as_stage(self, stage: Stage, work: Work, forward: Callable[[int], Tensor], sums: Tensor) -> None:
        """The same, in the order of the pipeline's schedule."""
        kind, forwards, losses = self.config.model_parallel.pipeline_schedule, 0, deque[Tensor | None]()
        for is_forward in schedule(kind, self.stage, self.shape.stages, work.passes):
            if is_forward:
                stage.on_entry = functools.partial(work.reseed, forwards, self.stage)
                losses.append(stage.forward(functools.partial(forward, forwards)))
                forwards += 1
            else:
                self._before_backward(last=forwards == work.passes and len(losses) == 1)
                stage.backward(losses.popleft())
        stage.on_entry = self._outputs = None
        stage.drain()
        # Only the last stage runs the code after the layers, such as a BatchNorm in the head.
        share = functools.partial(dist.broadcast, src=self._groups.last_rank, group=self._groups.forward)
        in_buckets(stage.outer_buffers(), self._bucket_bytes, share)
        summing = dist.all_reduce(sums, async_op=True)
        self._reduce_the_rest()
        summing.wait()

    def _before_backward(self, last: bool) -> None:
        """Several copies of a sharded model sum their gradients only once an iteration."""
        if self.shape.shards < self.shape.data:
            for module in self._sharded:
                module.set_requires_all_reduce(last, recurse=False)

    def _reduce_the_rest(self) -> None:
        """What FSDP has not: over the stages for parameters outside the layers, and over the data-parallel ranks."""
        shape, groups = self.shape, self._groups
        trained = [each for each in self._parameters.values() if each.requires_grad]
        for each in trained if shape.tensor > 1 else ():
            if is_cut(each.grad) and each.grad.placements != each.placements:  # type: ignore[attr-defined, union-attr]
                each.grad = each.grad.redistribute(placements=each.placements)  # type: ignore[attr-defined, union-attr]
        over_data = [each for each in trained if shape.data > 1 and not _is_sharded(each)]
        over_stages = [each for each in trained if shape.stages > 1 and each in self._everywhere]
        if not over_data and shape.stages == 1:
            return
        # A parameter that no rank has used must stay without a gradient, as it would on one process.
        flags = self.world.agree(
            *(getattr(self._parameters.get(name), "grad", None) is not None for name in self._names)
        )
        used = {self._parameters.get(name) for name, flag in zip(self._names, flags, strict=True) if flag}
        for parameters, group, divisor in (
            (over_stages, getattr(groups, "forward", None), 1),
            (over_data, groups.data, shape.data),
        ):
            gradients = [_dense_gradient(each) for each in parameters if each in used]
            in_buckets(gradients, self._bucket_bytes, functools.partial(_sum_up, group=group, divisor=divisor))

    def gradient_norm(self, parameters: list[nn.Parameter], norm_type: float, clips: bool) -> Tensor:
        in_stage = self.shape.data * self.shape.tensor
        holders = [in_stage * (self.shape.stages if each in self._everywhere else 1) for each in parameters]
        gradients: list[Any] = [each.grad for each in parameters]
        return global_norm(gradients, holders, norm_type, self.device)


def _sum_up(flat: Tensor, group: Any, divisor: int) -> None:
    dist.all_reduce(flat.div_(divisor), group=group)


def _is_sharded(parameter: Any) -> bool:
    return is_cut(parameter) and "shard" in parameter.device_mesh.mesh_dim_names


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    parameter.grad = gradient.to_dense() if gradient.is_sparse else gradient
    return parameter.grad


def _nothing(outputs: list[Any], loss: Tensor | None) -> Tensor:
    """For weight 0. The backward pass must run, for its collectives, but not through a loss that may be NaN."""
    tensors = [each for each in tree_leaves(outputs) if isinstance(each, Tensor) and each.requires_grad]
    assert loss is not None
    return torch.stack([each.reshape(-1)[:0].sum().float() for each in tensors or [loss]]).sum()
