"""Running torch's loader workers so that they outlive a stop signal, and no longer than the run."""

import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from onward.errors import OnwardError
from onward.stops import STOP_SIGNALS, held_back

_PATIENCE_SEC = 0.5


def unchanged(value: Any) -> Any:
    return value


class _Start:
    """The `worker_init_fn`. A class, so that spawned workers can be sent it."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker: int) -> None:
        # Schedulers and terminals signal the whole process group, and the iteration still needs its batch.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code expects its own.
        if self._users_own is not None:
            self._users_own(worker)


def through_workers(
    wrapper: Any, tickets: Iterable[Any] | None, loader: DataLoader[Any], count: int, seed: int
) -> Generator[Any, None, None]:
    """What `wrapper` makes of each ticket, or yields by itself, with the settings of the user's loader."""
    driven = DataLoader(
        wrapper,
        batch_size=None,
        sampler=tickets,
        collate_fn=unchanged,
        num_workers=count,
        pin_memory=loader.pin_memory and torch.cuda.is_initialized(),
        timeout=loader.timeout,
        worker_init_fn=_Start(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator().manual_seed(seed),
    )
    with held_back(STOP_SIGNALS), warnings.catch_warnings():  # Until each worker has its handlers.
        warnings.filterwarnings("ignore", "This DataLoader will create")  # The user's loader has said so.
        source = iter(driven)
    try:
        for item in source:
            if isinstance(item, OnwardError):
                raise item
            yield item
    finally:
        _shut_down(source)


def _shut_down(source: Any) -> None:
    """torch would wait 5 s for each busy worker, and then send a signal that ours ignore."""

    def kill() -> None:
        for process in source._workers:
            process.kill()

    if source._worker_pids_set:  # Or torch takes the kill for a crash.
        torch._C._remove_worker_pids(id(source))
        source._worker_pids_set = False
    timer = threading.Timer(_PATIENCE_SEC, kill)
    timer.start()
    try:
        source._shutdown_workers()
    finally:
        timer.cancel()
        timer.join()
        kill()
    for process in source._workers:
        process.join()
    for queue in source._index_queues:
        if feeder := queue._thread:
            feeder.join(_PATIENCE_SEC)
