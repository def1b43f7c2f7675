"""Tensors on disk, laid out by the planners of `torch.distributed.checkpoint`, and without its pickles.

Each rank writes its chunks of tensors to a safetensors file, and `tensors.json` says at which byte of which file each
begins. Onward reads by that index alone, so it also reads format 1, whose files have no header.

The planners are driven from here because DCP's own `save` and `load` run collectives and change the
warnings filter, and neither may happen on a background thread.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from onward.checkpoint.header import header_of
from onward.checkpoint.tree import dtype_named
from onward.runs.checkpoints import new_checksum
from onward.shards import is_sharded

INDEX = "tensors.json"

_BLOCK_BYTES = 1 << 20  # Small enough to be still in the cache when it is written.
_PIECES_PER_BLOCK = 1024  # The most that `writev` takes.
_CHUNKS_PER_FILE = 100_000  # safetensors refuses a header of over 100 MB.
_PLAIN: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


class Place(NamedTuple):
    """Where a chunk lies in its whole tensor."""

    shape: list[int]
    offsets: list[int]


def places_of(tensors: dict[str, torch.Tensor]) -> dict[str, Place]:
    """Where this rank's chunk of each tensor lies."""
    planner = DefaultSavePlanner(**_PLAIN)
    planner.set_up_planner(dict(tensors))
    described: dict[str, Any] = {item.index.fqn: item.tensor_data for item in planner.create_local_plan().items}
    return {key: Place(list(each.size), list(each.chunk.offsets)) for key, each in described.items()}


def write_tensors(
    folder: Path,
    chunks: dict[str, torch.Tensor],
    places: dict[str, Place],
    tied: dict[str, str],
    cancelled: threading.Event,
    rank: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the index of what this rank wrote, and each file's size and checksum. A chunk without a place is whole."""
    keys = sorted(chunks, key=lambda key: -chunks[key].itemsize)  # So each is aligned for a reader that maps the file.
    index: dict[str, Any] = {}
    files, offsets_of = {}, {key: place.offsets for key, place in places.items()}
    for number, first in enumerate(range(0, max(1, len(keys)), _CHUNKS_PER_FILE)):
        name = f"tensors-{rank}-{number}.safetensors" if number else f"tensors-{rank}.safetensors"
        held = {key: chunks[key] for key in keys[first : first + _CHUNKS_PER_FILE]}
        header = header_of(held, offsets_of, tied)
        files[name] = _write_file(folder / name, header, held.values(), cancelled)
        at = len(header)
        for key, tensor in held.items():
            shape, offsets = places.get(key) or (list(tensor.shape), [0] * tensor.ndim)
            chunk = {"offsets": offsets, "sizes": list(tensor.shape), "file": name, "at": at}
            index[key] = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape, "chunks": [chunk]}
            at += tensor.nbytes
    return index, files


def _write_file(
    path: Path, header: bytes, chunks: Iterable[torch.Tensor], cancelled: threading.Event
) -> dict[str, Any]:
    """Write it durably, and return its size and checksum."""
    checksum = new_checksum()
    contents = (_bytes_of(each.detach().cpu().resolve_conj().resolve_neg().contiguous()) for each in chunks)
    with path.open("wb", buffering=0) as file:
        for block in _blocks(itertools.chain([memoryview(header)], contents)):
            if cancelled.is_set():
                raise InterruptedError("the save was given up")
            for piece in block:
                checksum.update(piece)
            _write_block(file.fileno(), block)
        os.fsync(file.fileno())
        return {"size": file.tell(), "checksum": checksum.hexdigest()}


def _blocks(contents: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    """The same bytes in blocks of one size, which the system writes a fifth quicker than many small tensors."""
    block, room = list[memoryview](), _BLOCK_BYTES
    for rest in contents:
        while rest:
            block.append(rest[:room])
            rest, room = rest[room:], room - len(block[-1])  # noqa: PLW2901
            if not room or len(block) == _PIECES_PER_BLOCK:
                yield block
                block, room = [], _BLOCK_BYTES
    yield block


def _write_block(file: int, block: list[memoryview]) -> None:
    written = os.writev(file, block)
    while written < sum(map(len, block)):  # A disk that fills up takes a part, and gives its error at the next call.
        written += os.write(file, b"".join(block)[written:])


def read_index(folder: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
    return index


def read_tensors(folder: Path, index: dict[str, Any], targets: dict[str, torch.Tensor]) -> None:
    """Fill the targets in place, however they and the saved tensors are cut up."""
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda name: stack.enter_context((folder / Path(name).name).open("rb")))
        for entry, chunk, target, window in _reads(index, targets):
            file, dtype = opened(chunk["file"]), dtype_named(entry["dtype"])
            is_alike = list(target.shape) == chunk["sizes"] and target.dtype == dtype
            if is_alike and target.is_cpu and target.is_contiguous():
                _read_into(target, file, chunk)
            else:
                target.copy_(_read_into(torch.empty(chunk["sizes"], dtype=dtype, device="cpu"), file, chunk)[window])


def _reads(index: dict[str, Any], targets: dict[str, torch.Tensor]) -> Iterator[tuple[Any, Any, torch.Tensor, Any]]:
    """Plan the reads: each has a tensor's entry, a chunk of it, the part of a target to fill, and the chunk's part."""
    cut = {}
    for key, target in targets.items():
        entry, chunks = index[key], index[key]["chunks"]
        is_whole = len(chunks) == 1 and chunks[0]["sizes"] == entry["shape"] == list(target.shape)
        if is_whole and not is_sharded(target):  # Planning it would take longer than reading a small one.
            yield entry, chunks[0], target.detach(), ...
        else:
            cut[key] = target
    planner = DefaultLoadPlanner(**_PLAIN)
    planner.set_up_planner(cut, Metadata({key: _described(index[key]) for key in cut}))
    for item in planner.create_local_plan().items:
        entry, offsets = index[item.storage_index.fqn], list(item.storage_index.offset or ())
        chunk = next(each for each in entry["chunks"] if each["offsets"] == offsets)
        window = zip(item.storage_offsets, item.lengths, strict=True)
        yield entry, chunk, planner.resolve_tensor(item).detach(), tuple(slice(at, at + size) for at, size in window)


def _described(entry: dict[str, Any]) -> TensorStorageMetadata:
    if sum(math.prod(each["sizes"]) for each in entry["chunks"]) != math.prod(entry["shape"]):
        raise ValueError("a tensor's chunks do not fill it")
    chunks = [ChunkStorageMetadata(torch.Size(each["offsets"]), torch.Size(each["sizes"])) for each in entry["chunks"]]
    return TensorStorageMetadata(TensorProperties(dtype_named(entry["dtype"])), torch.Size(entry["shape"]), chunks)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _read_into(tensor: torch.Tensor, file: io.BufferedReader, chunk: dict[str, Any]) -> torch.Tensor:
    file.seek(chunk["at"])
    if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
        raise ValueError(f"{chunk['file']} ends too early")
    return tensor
