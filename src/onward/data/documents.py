"""Where a `Packed` gets its tokens: flat files, which are mapped, or a dataset of documents."""

import functools
import glob
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from onward.data.orders import length_of
from onward.errors import ConfigError, OnwardError

Tokens = NDArray[np.integer[Any]]

_KEY = "input_ids"
_MOST_MAPPED = 256  # Each takes a file descriptor.
_HEAD_BYTES, _FEWEST_TO_JUDGE = 8192, 256  # For the check of a `.bin` file's type.
_UPPER_HALF = 16  # A bound on the upper 16 bits of a token, for vocabularies of up to a million.
# llm.c's files, which modded-nanogpt uses too, begin with 256 int32: a mark, a version, and the number of tokens.
_LLM_C_MARKS = tuple(mark.to_bytes(4, "little") for mark in (20240520, 20240801))
_LLM_C_HEADER_BYTES = 1024


def names_files(given: Any) -> bool:
    """Whether it is a path or a glob, or a list of those."""
    parts = given if isinstance(given, list | tuple) else [given]
    return bool(parts) and all(isinstance(each, str | os.PathLike) for each in parts)


def find_files(given: Any) -> list[Path]:
    """The files that the paths and globs name, each once. The matches of one glob are sorted."""
    found: list[Path] = []
    for pattern in given if isinstance(given, list | tuple) else [given]:
        pattern = os.path.expanduser(pattern)  # noqa: PTH111, PLW2901
        matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not (files := [Path(each).absolute() for each in matches if not Path(each).is_dir()]):
            remedy = f"name the files in it, as {Path(matches[0], '*')}" if matches else "check the path"
            raise ConfigError(f"{pattern[:200]!r} matches no file; {remedy}")
        found += files
    return list(dict.fromkeys(found))


class TokenFiles:
    """Flat files of tokens. A file is mapped when it is first read, so that many cost nothing at the start."""

    def __init__(self, given: Any, dtype: Any) -> None:
        self._files = [_layout_of(path, dtype) for path in find_files(given)]
        self.lengths = np.array([length for *_, length in self._files], dtype=np.int64)

    def __getitem__(self, index: int) -> Tokens:
        return _mapped(*self._files[index])


def _layout_of(path: Path, dtype: Any) -> tuple[str, int, str, int, int]:
    """The arguments of `_mapped`."""
    try:
        status = path.stat()
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, mode="r")
            if array.ndim != 1 or array.dtype.kind not in "iu":
                raise ValueError(f"it holds {array.dtype} of shape {list(array.shape)}, not one row of whole numbers")
            return str(path), status.st_mtime_ns, array.dtype.str, array.offset, len(array)
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"cannot read the token file {path}: {cause}; write it again, as a flat array of tokens"
        ) from None
    if path.suffix.lower() != ".bin":
        raise ConfigError(f"{path} is no token file; give .npy or .bin files, and tokenise text first")
    kind = _whole_type(dtype, path)
    if status.st_size % kind.itemsize:
        raise ConfigError(
            f"{path} has {status.st_size:,} bytes, which is no whole number of {kind.name} tokens; "
            "correct dtype, or write the file again"
        )
    offset = _LLM_C_HEADER_BYTES if head.startswith(_LLM_C_MARKS) else 0
    length = (status.st_size - offset) // kind.itemsize
    if offset and (counted := int.from_bytes(head[8:12], "little")) != length:
        raise ConfigError(
            f"{path} has llm.c's header, which counts {counted:,} tokens, but holds {max(length, 0):,} of the type "
            f"{kind.name}; correct dtype, or write the file again"
        )
    if not offset and _are_halves(np.frombuffer(head, kind)):
        raise ConfigError(
            f"as {kind.name}, every second token of {path} is below {_UPPER_HALF}, as if its type were wider; "
            f"give that as dtype, such as uint{16 * kind.itemsize}, or if the tokens are so, save them as .npy"
        )
    return str(path), status.st_mtime_ns, kind.str, offset, length


def _are_halves(tokens: Tokens) -> bool:
    """Whether they are the lower and upper halves of wider numbers."""
    lower, upper = tokens[::2], tokens[1::2]
    if len(upper) < _FEWEST_TO_JUDGE or (most := int(upper.max())) >= _UPPER_HALF:
        return False
    return bool(np.mean((lower < 0) | (lower > 2 * most)) > 0.5)


def _whole_type(dtype: Any, path: Path) -> np.dtype[Any]:
    try:
        kind = np.dtype(dtype if isinstance(dtype, type) else str(dtype).removeprefix("torch."))
    except TypeError:
        kind = None
    if kind is None or kind.kind not in "iu":
        given = "does not say its tokens' type" if dtype is None else f"cannot have tokens of the type {dtype}"
        raise ConfigError(f"{path} {given}; give dtype, such as uint16 or uint32")
    return kind


@functools.lru_cache(maxsize=_MOST_MAPPED)
def _mapped(path: str, modified_ns: int, dtype: str, offset: int, length: int) -> Tokens:
    """As a plain array, which is sliced several times as fast. A file that has been written again is mapped again."""
    return np.asarray(np.memmap(path, dtype, "r", offset, (length,)))


class Documents:
    """A map-style dataset whose items are sequences of tokens, or rows that have one as `input_ids`."""

    def __init__(self, dataset: Any) -> None:
        count = length_of(dataset)
        if count is None or not hasattr(dataset, "__getitem__") or isinstance(dataset, IterableDataset | Mapping):
            raise ConfigError(
                f"Packed cannot take documents from a {type(dataset).__name__}; "
                "give one map-style dataset of token sequences, or the paths of token files"
            )
        self._is_arrow = _is_stored_in_arrow(dataset)
        self.dataset = dataset.select_columns(_KEY).with_format("arrow") if self._is_arrow else dataset
        lengths = self._stored_lengths() if self._is_arrow else (len(self._read(each)) for each in range(count))
        self.lengths = np.fromiter(lengths, np.int64, count)

    def _stored_lengths(self) -> Iterable[int]:
        """Arrow knows them without reading a token."""
        for table in self.dataset.iter(100_000):
            for chunk in table[_KEY].chunks:
                yield from chunk.value_lengths().fill_null(0).to_numpy().tolist()

    def _read(self, index: int) -> Tokens:
        row = self.dataset[index]
        if self._is_arrow:
            return np.asarray(row[_KEY].chunk(0).flatten())
        tokens = np.asarray(row.get(_KEY) if isinstance(row, Mapping) else row)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ConfigError(
                f"document {index} is neither a sequence of tokens nor a row with {_KEY}, but {repr(row)[:80]}; "
                "tokenise the documents first"
            )
        return tokens

    def __getitem__(self, index: int) -> Tokens:
        if len(tokens := self._read(index)) != self.lengths[index]:
            raise OnwardError(
                f"document {index} had {self.lengths[index]} tokens and now has {len(tokens)}; "
                "give Packed documents that keep their lengths"
            )
        return tokens


def _is_stored_in_arrow(dataset: Any) -> bool:
    """Whether it is one of Hugging Face's datasets whose tokens are a column, and not the work of a transform."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    if type(dataset) is not kind or dataset.format["type"] == "custom":
        return False
    column = dataset.features.get(_KEY)
    return getattr(column, "length", -1) < 0 and "int" in getattr(getattr(column, "feature", None), "dtype", "")
