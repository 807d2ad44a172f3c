"""The loaders that a Hugging Face `Trainer` is given in place of its own."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._integrations._torch_loader import AttachedLoader
from toolkit.datasets import Batch, Loader
from toolkit.datasets._api import LoaderHandle, handle_of


class Feed:
    """Knows its own place in the data, so the trainer's `set_epoch` and skipping pass it by.

    Attributes:
        waiting: The tags of the batches that the trainer has fetched and not yet trained on.
    """

    def __init__(
        self, loader: AttachedLoader | Loader, model: Any, *, is_for_training: bool
    ) -> None:
        self.loader = loader
        self.waiting: deque[list[str]] = deque(maxlen=None if is_for_training else 0)
        self.is_over: Callable[[], bool] = lambda: False
        self._model, self._is_for_training = model, is_for_training
        self._endless: Iterator[Batch] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        if isinstance(self.loader, Loader) and self._is_for_training:
            return self.loader.num_batches(1)
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_over():
            return
        if isinstance(self.loader, AttachedLoader):
            for inputs in self.loader:
                self.waiting.append(self.loader.handle.last_tags)
                yield inputs
            return
        for batch in self._without_end(self.loader) if self._is_for_training else self.loader:
            self.waiting.append(batch.tags)
            yield _as_inputs(batch, self._model)

    def set_epoch(self, epoch: int) -> None:
        """The loader counts for itself. The trainer's count is wrong after a stream's resume."""

    def start_at(self, epoch: int, batch: int) -> None:
        """Go to where a checkpoint from outside the run was, by the trainer's count from 0."""
        loader = self.loader
        handle: LoaderHandle = handle_of(loader) if isinstance(loader, Loader) else loader.handle
        handle.go_to(handle.next_address()._replace(epoch=epoch + 1, batch=batch))

    def _without_end(self, loader: Loader) -> Iterator[Batch]:
        """A trainer takes equally many batches in each epoch, and a `Loader`'s epochs may differ.

        So each of its epochs goes on where the last one ended, and no batch is lost.
        """
        self._endless = self._endless or _epoch_after_epoch(loader)
        return itertools.islice(self._endless, None)  # Closing this leaves the other open.


def _epoch_after_epoch(loader: Loader) -> Iterator[Batch]:
    empty_passes = 0
    while empty_passes < 2:  # A resume may begin with one.
        empty_passes += 1
        for batch in loader:
            empty_passes = 0
            yield batch


def _as_inputs(batch: Batch, model: Any) -> dict[str, Any]:
    generates = hasattr(model, "can_generate") and model.can_generate()
    has_tokens = "input_ids" in batch or "data" in batch
    if generates and has_tokens and not model.config.is_encoder_decoder:
        return batch.to_transformers()
    tensors = batch.to_torch()
    inputs = dict(tensors)
    if "input_ids" in inputs and hasattr(model, "config"):
        inputs.setdefault("attention_mask", tensors.mask("input_ids").long())
    if (
        "labels" in inputs
        and inputs["labels"].ndim == 2
        and not inputs["labels"].is_floating_point()
    ):
        inputs["labels"] = inputs["labels"].masked_fill(~tensors.mask("labels"), -100)
    return inputs
