"""Fetching a batch in the training process as a loader's worker would: on one thread."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

# `torch.set_num_threads` also stops MKL for good from choosing a count for each product, which makes a small
# transformer's iteration 7% slower. So the two libraries are told directly, where torch has them.
_LIBRARIES = ctypes.PyDLL(torch._C.__file__)
_set_threads: Callable[[int], Any] = getattr(_LIBRARIES, "omp_set_num_threads", torch.set_num_threads)
_swap_mkl_threads: Callable[[int], int] = getattr(_LIBRARIES, "MKL_Set_Num_Threads_Local", lambda count: 0)


def like_a_worker(action: Callable[..., _T], *arguments: Any) -> _T:
    """The thread count changes the last bits of a sum."""
    if (threads := torch.get_num_threads()) == 1:
        return action(*arguments)
    _set_threads(1)
    mkl_threads = _swap_mkl_threads(1)
    try:
        return action(*arguments)
    finally:
        _swap_mkl_threads(mkl_threads)
        _set_threads(threads)
