"""Storage for `torch.distributed.checkpoint` without its pickles.

Each rank writes its chunks of tensors back to back, as raw bytes, and `tensors.json` says where they are.
"""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from onward.checkpoint.tree import dtype_named
from onward.runs.checkpoints import new_checksum

INDEX = "tensors.json"

_BLOCK_BYTES = 1 << 20  # Small enough to be still in the cache when it is written.


def write_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the index, and each file's size and checksum."""
    writer = _Writer(folder)
    _call(save, tensors, storage_writer=writer)
    return writer.index, writer.files


def read_index(folder: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
    return index


def read_tensors(folder: Path, index: dict[str, Any], targets: dict[str, torch.Tensor]) -> None:
    """Fill the targets in place."""
    _call(load, targets, storage_reader=_Reader(folder, index))


def _call(operation: Callable[..., Any], tensors: dict[str, torch.Tensor], **storage: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            operation(tensors, no_dist=True, **storage)
        except CheckpointException as error:  # It is no Exception, and hides the cause.
            raise next(iter(error.failures.values()))[0] from None


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(), 1), (1, 1)).view(torch.uint8).view(-1).numpy().data


def _done(result: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Passive:
    """The steps of DCP's protocol at which this storage has nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Passive, StorageWriter):
    def __init__(self, folder: Path) -> None:
        self.index: dict[str, Any] = {}
        self.files: dict[str, Any] = {}
        self._folder = folder

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._name = f"tensors-{kwargs.get('rank', 0)}.bin"

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "Future[list[WriteResult]]":
        results = []
        summary: dict[str, Any] = {}
        checksum = new_checksum()
        with (self._folder / self._name).open("wb") as file:
            for item in plan.items:
                tensor: Any = planner.resolve_data(item)
                data = _bytes_of(tensor.cpu().resolve_conj().resolve_neg().contiguous())
                results.append(WriteResult(item.index, len(data), (self._name, file.tell(), summary)))
                for start in range(0, len(data), _BLOCK_BYTES):
                    checksum.update(data[start : start + _BLOCK_BYTES])
                    file.write(data[start : start + _BLOCK_BYTES])
            file.flush()
            os.fsync(file.fileno())
            summary.update(size=file.tell(), checksum=checksum.hexdigest())
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        described: dict[str, Any] = metadata.state_dict_metadata
        for result in (result for of_rank in results for result in of_rank):
            name, position, self.files[name] = result.storage_data
            whole = described[result.index.fqn]
            dtype = str(whole.properties.dtype).removeprefix("torch.")
            entry = self.index.setdefault(result.index.fqn, {"dtype": dtype, "shape": whole.size, "chunks": []})
            chunk = next(each for each in whole.chunks if each.offsets == result.index.offset)
            entry["chunks"].append({"offsets": chunk.offsets, "sizes": chunk.sizes, "file": name, "at": position})


class _Reader(_Passive, StorageReader):
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self._folder, self._index = folder, index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                key: TensorStorageMetadata(
                    TensorProperties(dtype_named(entry["dtype"])),
                    torch.Size(entry["shape"]),
                    [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]],
                )
                for key, entry in self._index.items()
            }
        )

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "Future[None]":
        for item in plan.items:
            entry = self._index[item.storage_index.fqn]
            offsets = list(item.storage_index.offset or ())
            chunk = next(each for each in entry["chunks"] if each["offsets"] == offsets)
            target, dtype = planner.resolve_tensor(item).detach(), dtype_named(entry["dtype"])
            fits = list(target.shape) == chunk["sizes"] and target.dtype == dtype
            if fits and target.is_cpu and target.is_contiguous():
                self._read_into(target, chunk)
            else:
                whole = self._read_into(torch.empty(chunk["sizes"], dtype=dtype), chunk)
                window = zip(item.storage_offsets, item.lengths, strict=True)
                target.copy_(whole[tuple(slice(start, start + length) for start, length in window)])
            planner.commit_tensor(item, target)
        return _done(None)

    def _read_into(self, tensor: torch.Tensor, chunk: dict[str, Any]) -> torch.Tensor:
        with (self._folder / Path(chunk["file"]).name).open("rb") as file:
            file.seek(chunk["at"])
            if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                raise ValueError(f"{chunk['file']} ends too early")
        return tensor
