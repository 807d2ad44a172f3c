"""The loaders that Lightning is given in place of the user's."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from toolkit._integrations._torch_loader import NO_MORE, AttachedLoader


class Feed:
    """A training `DataLoader`.

    It has no `state_dict`: Lightning would put that into its own checkpoints, and then refuse them
    in a program without the toolkit.
    """

    def __init__(self, loader: AttachedLoader) -> None:
        vars(self).update(loader=loader, _iterations=[])
        loader.handle.has_trainer = True
        try:
            len(loader)
        except (TypeError, NotImplementedError):
            loader.handle.is_fetched_ahead = True  # That is how Lightning learns of the last batch.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        iteration: Generator[Any, None, None] = self.loader.handle.iterate()
        self._iterations[:] = [iteration]
        return itertools.takewhile(lambda batch: batch is not NO_MORE, iteration)

    def end_epoch(self) -> None:
        """Lightning takes its count of batches, and leaves the iteration open."""
        while self._iterations:
            self._iterations.pop().close()
