"""PyTorch's workers at work for us, and this process standing in for one of them in a replay."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from toolkit._errors import contextmanager
from toolkit.datasets._api import OwnGenerators


def with_workers_of(
    loader: DataLoader[Any], reader: Any, seed: int, **options: Any
) -> DataLoader[Any]:
    """Return a loader with the workers of `loader`, over a reader of whole batches."""
    if loader.num_workers:
        options |= {
            "num_workers": loader.num_workers,
            "prefetch_factor": loader.prefetch_factor,
            "timeout": loader.timeout,
            "multiprocessing_context": loader.multiprocessing_context,
            "worker_init_fn": functools.partial(_set_up_worker, loader.worker_init_fn),
        }
    return DataLoader(
        reader,
        batch_size=None,
        collate_fn=_unchanged,
        pin_memory=loader.pin_memory,
        generator=torch.Generator().manual_seed(seed),  # Or it would draw from the global one.
        **options,
    )


class StandInWorker:
    """Lets a dataset that asks `get_worker_info()`, or needs `worker_init_fn`, be read here."""

    def __init__(self, loader: DataLoader[Any], dataset: Any, number: int, seed: int) -> None:
        self._info = None
        if not loader.num_workers:
            return
        seed = int(
            torch.empty((), dtype=torch.int64).random_(
                generator=torch.Generator().manual_seed(seed)
            )
        )
        self._info = torch_worker.WorkerInfo(
            id=number, num_workers=loader.num_workers, seed=seed + number, dataset=dataset
        )
        if loader.worker_init_fn is not None:
            with self.at_work(), OwnGenerators(seed % 2**32):
                torch.default_generator.manual_seed(seed + number)
                loader.worker_init_fn(number)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        outer, torch_worker._worker_info = torch_worker._worker_info, self._info
        try:
            yield
        finally:
            torch_worker._worker_info = outer


def _unchanged(batch: Any) -> Any:
    return batch


def _set_up_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(
        info, "dataset", info.dataset.dataset
    )  # Users expect theirs, not our reader.
    if hasattr(signal, "sigwaitinfo"):
        requests = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, requests)
        threading.Thread(target=_obey_only_parent, args=(requests,), daemon=True).start()
    if users_own is not None:
        users_own(number)


def _obey_only_parent(requests: set[signal.Signals]) -> None:
    """A scheduler asks all of a job's processes to stop. A worker's death would be a crash."""
    while True:
        sent = signal.sigwaitinfo(requests)
        if sent.si_signo == signal.SIGTERM and sent.si_pid == os.getppid():
            os._exit(0)
