"""The files of one checkpoint: its tensors, the state that ranks share, and each rank's own."""

import json
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.storage import INDEX, read_index, read_tensors, write_tensors
from onward.checkpoint.tree import Flattener, UnsavableError, decode, dtype_named
from onward.errors import RefusedError
from onward.runs.checkpoints import Checkpoint, new_checksum
from onward.runs.directory import FORMAT
from onward.runs.files import write_durably

_SHARED = "state.json"
_FILES = re.compile(r"state\.json|rank\d+\.json|tensors\.json|tensors-\d+\.bin")


def _own_file(rank: int) -> str:
    return f"rank{rank}.json"


@dataclass
class Snapshot:
    """State that is ready to be written. Its tensors are the live ones, until it has been staged."""

    documents: dict[str, Any]  # By file name.
    tensors: dict[str, torch.Tensor]
    copies: list[torch.cuda.Event] = field(default_factory=list)  # From a GPU, and perhaps still under way.
    cancelled: threading.Event = field(default_factory=threading.Event)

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

    def wait(self) -> None:
        for copy in self.copies:
            copy.synchronize()

    def write(self, folder: Path) -> dict[str, Any]:
        """Write durably, and return each file's size and checksum."""
        self.wait()
        index, files = write_tensors(folder, self.tensors, self.cancelled)
        for name, document in {INDEX: index, **self.documents}.items():
            data, checksum = json.dumps(document, separators=(",", ":")).encode(), new_checksum()
            write_durably(folder / name, data)
            checksum.update(data)
            files[name] = {"size": len(data), "checksum": checksum.hexdigest()}
        return files


def read_state(
    checkpoint: Checkpoint, device: torch.device, rank: int = 0, only: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The shared parts and one rank's, or `only` some parts, of a checkpoint that has been verified."""
    files, kind = checkpoint.manifest["files"], checkpoint.manifest.get("type")
    if checkpoint.manifest.get("format", 0) > FORMAT:
        raise RefusedError(f"{checkpoint.path} has a newer format than this Onward reads; upgrade Onward")
    if kind is not None and _SHARED not in files:
        raise RefusedError(f"only {kind} can read {checkpoint.path}; give that as checkpoint.type to `onward run`")
    if kind is None and (strangers := [name for name in files if not _FILES.fullmatch(name)]):
        raise _foreign(checkpoint.path, f"it has {strangers[0]}")
    return read_folder(checkpoint.path, device, rank, only)


def _foreign(folder: Path, sign: str) -> RefusedError:
    return RefusedError(
        f"{folder} has good checksums, but is not what Onward writes ({sign}); "
        "move it out of the run to go on from the one before"
    )


def read_folder(folder: Path, device: torch.device, rank: int = 0, only: tuple[str, ...] = ()) -> dict[str, Any]:
    try:
        parts = json.loads((folder / _SHARED).read_bytes()) | json.loads((folder / _own_file(rank)).read_bytes())
        parts = {part: parts[part] for part in only} or parts
        index = read_index(folder)
        tensors = {
            key: torch.empty(index[key]["shape"], dtype=dtype_named(index[key]["dtype"]), device="cpu")
            for key in _tensor_keys(parts)
        }
        read_tensors(folder, index, tensors)
        state: dict[str, Any] = decode(parts, tensors.__getitem__, device)
    except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
        raise _foreign(folder, type(error).__name__) from None
    return state


def _tensor_keys(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node.get("$") in ("tensor", "device tensor"):
        yield node["value"]
    elif isinstance(node, dict) and node.get("$") in ("array", "scalar"):
        yield node["value"][2]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _tensor_keys(child)
