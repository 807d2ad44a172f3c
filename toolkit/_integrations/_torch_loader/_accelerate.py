"""What a loader that accelerate has prepared does beside reading, which we must do in its place.

Its own iteration stays a batch ahead of the loop, to learn which is the last. That would put every
position and every crash report off by one.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._errors import contextmanager
from toolkit._integrations._torch_loader._orders import seed_of


def is_prepared(loader: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and type(loader) in (
        module.DataLoaderShard,
        module.DataLoaderDispatcher,
    )


def is_dispatched(loader: Any) -> bool:
    """Tell whether rank 0 reads for all ranks."""
    is_dispatcher = is_prepared(loader) and type(loader).__name__ == "DataLoaderDispatcher"
    return is_dispatcher and loader.state.num_processes > 1


class Preparation:
    """That of a plain `DataLoader`, which is none."""

    counts_batches = False
    chosen_epoch: int | None = None  # What the user last gave to the loader's `set_epoch`.

    @staticmethod
    def of(loader: object) -> "Preparation":
        return _Accelerated(loader) if is_prepared(loader) else Preparation()

    def shared_seed(self, sampler: object) -> int:
        return seed_of(sampler)

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        yield

    def deliver(self, batch: Any, has_more: Callable[[], bool]) -> Any:
        return batch


class _Accelerated(Preparation):
    counts_batches = True  # It steps the optimizer at the last batch, which must come.

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._utils = sys.modules["accelerate.utils"]
        self._device = loader.state.device if hasattr(loader, "state") else loader.device

    def shared_seed(self, sampler: object) -> int:
        if kinds := getattr(self._loader, "rng_types", None):
            generator = self._loader.synchronized_generator
            shared = [kind for kind in kinds if kind != "generator" or generator is not None]
            self._utils.synchronize_rng_states(shared, generator)
        return seed_of(sampler)

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        chosen, self.chosen_epoch = self.chosen_epoch, None
        self._loader.begin()
        self._loader.set_epoch(number - 1 if chosen is None else chosen)
        try:
            yield
        finally:
            self._loader.end()

    def deliver(self, batch: Any, has_more: Callable[[], bool]) -> Any:
        self._loader.end_of_dataloader = not has_more()
        if self._device is None:
            return batch
        return self._utils.send_to_device(
            batch, self._device, non_blocking=self._loader._non_blocking
        )
