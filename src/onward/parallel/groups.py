"""The process groups of a shape. Making them is collective, and they are kept for the life of the world."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from onward.parallel.shape import Shape
from onward.parallel.world import World


class Groups:
    def __init__(self, world: World, shape: Shape, device_type: str) -> None:
        self.shape = shape
        self.stage, self.data_rank, self.tensor_rank = shape.place(world.rank)
        ranks = torch.arange(world.size, device="cpu").view(shape.stages, shape.data, shape.tensor)
        self.first_data_rank = int(ranks[self.stage, 0, self.tensor_rank])
        self.data = _along(ranks, 1) if shape.data > 1 else None
        if shape.stages > 1:
            # Each direction has its own, so that a send in one never queues behind a receive in the other.
            self.forward, self.backward, self.headers = _along(ranks, 0), _along(ranks, 0), _along(ranks, 0, "gloo")
            stride = shape.data * shape.tensor
            self.previous_rank, self.next_rank = world.rank - stride, world.rank + stride
            self.last_rank = int(ranks[-1, self.data_rank, self.tensor_rank])
        if shape.shards * shape.tensor > 1:
            sizes = (shape.stages, shape.data // shape.shards, shape.shards, shape.tensor)
            mesh = init_device_mesh(device_type, sizes, mesh_dim_names=("stage", "copy", "shard", "tensor"))
            self.tensor_mesh: DeviceMesh = mesh["tensor"]
            self.shard_mesh: DeviceMesh = mesh["shard"] if shape.shards == shape.data else mesh["copy", "shard"]


def _along(ranks: torch.Tensor, dimension: int, backend: str | None = None) -> Any:
    lists = ranks.movedim(dimension, -1).reshape(-1, ranks.shape[dimension]).tolist()
    return dist.new_subgroups_by_enumeration(lists, backend=backend)[0]


@functools.cache
def groups_of(world: World, shape: Shape, device_type: str) -> Groups:
    return Groups(world, shape, device_type)
