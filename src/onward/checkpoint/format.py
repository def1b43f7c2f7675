"""The files of one checkpoint: its tensors, the state that ranks share, and each rank's own."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.storage import INDEX, read_index, read_tensors, write_tensors
from onward.checkpoint.tree import Flattener, UnsavableError, decode, dtype_named
from onward.errors import RefusedError
from onward.runs.checkpoints import Checkpoint, new_checksum
from onward.runs.files import write_durably

_SHARED = "state.json"


def _own_file(rank: int) -> str:
    return f"rank{rank}.json"


@dataclass
class Snapshot:
    """State that is ready to be written. Its tensors are the live ones, not copies."""

    documents: dict[str, Any]  # By file name.
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of(cls, shared: dict[str, Any], own: dict[str, Any], rank: int) -> "Snapshot":
        flattener = Flattener()
        try:
            documents = {
                _SHARED: {part: flattener.encode(value, part) for part, value in shared.items()},
                _own_file(rank): {part: flattener.encode(value, f"rank{rank}/{part}") for part, value in own.items()},
            }
        except UnsavableError as error:
            raise UnsavableError(
                f"cannot save the run's state: {error}; "
                "let state_dict give only tensors, arrays, numbers, text, and lists and dicts of them"
            ) from None
        return cls(documents, flattener.tensors)

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def write(self, folder: Path) -> dict[str, Any]:
        """Write durably, and return each file's size and checksum."""
        index, files = write_tensors(folder, self.tensors)
        for name, document in {INDEX: index, **self.documents}.items():
            data, checksum = json.dumps(document, separators=(",", ":")).encode(), new_checksum()
            write_durably(folder / name, data)
            checksum.update(data)
            files[name] = {"size": len(data), "checksum": checksum.hexdigest()}
        return files


def read_state(checkpoint: Checkpoint, device: torch.device, rank: int = 0, only: str | None = None) -> dict[str, Any]:
    """The shared parts and one rank's, or `only` one part, of a checkpoint that has been verified."""
    folder = checkpoint.path
    try:
        parts = json.loads((folder / _SHARED).read_bytes()) | json.loads((folder / _own_file(rank)).read_bytes())
        if only is not None:
            parts = {only: parts[only]}
        index = read_index(folder)
        tensors = {
            key: torch.empty(index[key]["shape"], dtype=dtype_named(index[key]["dtype"]), device="cpu")
            for key in _tensor_keys(parts)
        }
        read_tensors(folder, index, tensors)
        state: dict[str, Any] = decode(parts, tensors.__getitem__, device)
    except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
        raise RefusedError(
            f"{folder} has good checksums, but is not what Onward writes ({type(error).__name__}); "
            "move it out of the run to go on from the one before"
        ) from None
    return state


def _tensor_keys(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node.get("$") in ("tensor", "device tensor"):
        yield node["value"]
    elif isinstance(node, dict) and node.get("$") in ("array", "scalar"):
        yield node["value"][2]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _tensor_keys(child)
