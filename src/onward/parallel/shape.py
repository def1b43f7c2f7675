"""How a world is divided among the kinds of parallelism, and where a rank stands in it."""

from dataclasses import dataclass

from onward.config.sections import Config
from onward.errors import ConfigError


def divisors(number: int) -> str:
    return ", ".join(str(each) for each in range(1, number + 1) if number % each == 0)


@dataclass(frozen=True)
class Shape:
    """Neighbouring ranks share tensors, which needs the fastest links; stages lie furthest apart."""

    stages: int = 1
    data: int = 1
    shards: int = 1  # Of the data-parallel ranks, how many share one copy of the model.
    tensor: int = 1

    @classmethod
    def of(cls, config: Config, ranks: int) -> "Shape":
        given = config.model_parallel
        stages, tensor = given.pipeline_parallel_size, given.tensor_parallel_size
        if ranks % (stages * tensor):
            raise ConfigError(
                f"model_parallel.tensor_parallel_size={tensor} x pipeline_parallel_size={stages} does not divide "
                f"the number of ranks, {ranks}; launch a multiple of {stages * tensor} (--nproc {stages * tensor}), "
                f"or make that product one of {divisors(ranks)}"
            )
        data = ranks // (stages * tensor)
        if given.data_parallel_size not in (None, data):
            raise ConfigError(
                f"model_parallel.data_parallel_size={given.data_parallel_size}, but {ranks} ranks leave {data}; "
                f"remove it, set it to {data}, or launch {(given.data_parallel_size or 0) * stages * tensor} ranks"
            )
        shards = (given.shard_size or data) if config.trainer.distributed_parallelism == "fsdp" else 1
        if data % shards:
            raise ConfigError(
                f"model_parallel.shard_size={shards} does not divide the {data} data-parallel ranks; "
                f"use one of {divisors(data)}"
            )
        if tensor > 1 and not given.tensor_plan:
            raise ConfigError(
                f"model_parallel.tensor_parallel_size={tensor} needs a tensor_plan, "
                "such as {'blocks.*.up': colwise, 'blocks.*.down': rowwise}"
            )
        shape = cls(stages, data, shards, tensor)
        if ranks > 1 and config.checkpoint.type is not None:
            raise ConfigError("checkpoint.type works on one process only; write your files in on_checkpoint_saved")
        if shape.splits_model and config.checkpoint.jit._on:
            raise ConfigError("checkpoint.jit needs the whole model; add it to the finished run, on one process")
        return shape

    @property
    def splits_model(self) -> bool:
        return self.stages * self.shards * self.tensor > 1

    def place(self, rank: int) -> tuple[int, int, int]:
        """Its stage, its data-parallel rank and its tensor-parallel rank."""
        return rank // (self.data * self.tensor), rank // self.tensor % self.data, rank % self.tensor

    def __str__(self) -> str:
        kind = "DDP" if self.shards == 1 else "FSDP" if self.shards == self.data else f"FSDP by {self.shards}"
        sizes = {kind: self.data, "tensor parallel": self.tensor, "pipeline": self.stages}
        return ", ".join(f"{name} x {size}" for name, size in sizes.items() if size > 1) or "one process"


def stage_lengths(layers: int, stages: int) -> list[int]:
    """As LiBai splits them: the last stage also has the head, so in a deep pipeline it gets fewer layers."""
    spare = min(stages - 1, layers // stages) if stages >= 4 and layers >= 8 and layers % stages == 0 else 0
    each, rest = divmod(layers + spare, stages)
    lengths = [each + (stage >= stages - rest) for stage in range(stages)]
    lengths[-1] -= spare
    return lengths
