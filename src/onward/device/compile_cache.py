"""Where `torch.compile` keeps its code. torch's own place is the temporary folder, which a new node has empty."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import xxhash

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@contextlib.contextmanager
def lasting_compile_cache(compiles_for_cpu: bool) -> Iterator[None]:
    """Meanwhile it is in the user's cache folder, unless the user has chosen a place or that cannot be written."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch sets the variable itself, as soon as its compiler is imported.
    before, folder = os.environ.get(_VARIABLE, default_cache_dir()), _users_folder()
    with contextlib.ExitStack() as stack:
        stack.callback(os.environ.__setitem__, _VARIABLE, before)
        os.environ[_VARIABLE] = str(folder) if before == default_cache_dir() and _is_writable(folder) else before
        if compiles_for_cpu:
            stack.enter_context(_headers_in(Path(os.environ[_VARIABLE], "precompiled_headers")))
        yield


@contextlib.contextmanager
def _headers_in(folder: Path) -> Iterator[None]:
    """torch has no setting for their place. It builds them anew, for seconds, even if it has nothing to compile."""
    from torch._inductor import codecache

    before = {name: getattr(codecache, name, None) for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR")}
    vars(codecache).update(_HEADER_DIR=str(folder), _HEADER_LOCK_DIR=str(folder / "locks"))
    try:
        yield
    finally:
        vars(codecache).update(before)


def _users_folder() -> Path:
    """One for each kind of processor: code is built for the machine at hand, and nodes that share a home may differ."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  # It never raises.
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    processor = f"{platform.machine()}-{xxhash.xxh32_hexdigest(' '.join(features).encode())}"
    return Path(root, "onward", "compiled", f"torch-{torch.__version__}-{processor}")


def _is_writable(folder: Path) -> bool:
    """torch makes it when it first compiles, so a job that never does leaves nothing."""
    existing = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return folder.is_absolute() and existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
