"""The base class of sources that another program or library reads."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from typing import Any

from toolkit.datasets._base._errors import DataError, unless_excused
from toolkit.datasets._base._spec import Array, Seq
from toolkit.datasets._core._rows import Progressing, Rows, Stream
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._items import check_item
from toolkit.datasets._order import Order, Shard

# The arrays are made on demand, so that a sequence that is not wanted cannot fail.
Items = Generator[tuple[str, Callable[[], Mapping[str, Any]]], None, None]


class StreamSource(Dataset):
    """A source that another program or library reads, from an epoch's start to its end.

    A subclass sets `spec` and defines `_read_epoch`. This checks and shards what it yields.
    """

    _instead_of_getitem = "To change its sequences, wrap it in a PostprocessingDataset."

    def _read_epoch(self, epoch: int, order: Order, tags: list[str] | None) -> Items:
        """Yield each sequence's tag and arrays: the epoch's own, or those of `tags` in order."""
        raise NotImplementedError

    def _count_epoch(self, epoch: int, order: Order) -> int | None:
        """Return how many sequences an epoch has, if that is known beforehand."""
        return None

    @property
    def _varies_by_epoch(self) -> bool:
        return True

    def _require_corpus(self) -> Rows:
        raise self._no_random_access(
            "can only be read in order",
            " or a Loader; in a MetaDataset, set seq_order_control_dataset; or write it to a file "
            "once with `toolkit data dump`",
        )

    def _arrange_epoch(self, epoch: int, order: Order) -> Stream:
        count, shard = self._count_epoch(epoch, order), order.shard
        read = functools.partial(self._checked, epoch, order, None, count, shard)
        kept = None if count is None else len(range(shard.number, count, shard.total))
        return Stream(self._unwindowed_spec(), read, kept)

    def _stream_of_tags(self, tags: list[str], epoch: int, order: Order) -> Rows | Stream:
        """Return exactly these sequences, for a `MetaDataset` whose order is another's."""
        read = functools.partial(self._checked, epoch, order, tags, len(tags), Shard())
        return self._frame_window.epoch(Stream(self._unwindowed_spec(), read, len(tags)))

    def _checked(
        self, epoch: int, order: Order, tags: list[str] | None, count: int | None, shard: Shard
    ) -> Progressing:
        if count == 0:
            return
        spec, done = self._unwindowed_spec(), 0

        def check(make_arrays: Callable[[], object], tag: str) -> dict[str, Array]:
            return check_item(make_arrays(), spec, tag, self.name)

        with contextlib.closing(self._read_epoch(epoch, order, tags)) as items:
            for tag, make_arrays in items:
                if done == count or (tags and tag != tags[done]):
                    expected = repr(tags[done]) if tags and done != count else "the epoch's end"
                    problem = f"expected {expected} after {done} sequences, found this one."
                    raise DataError(problem, dataset=self.name, tag=tag)
                done += 1
                if (done - 1) % shard.total != shard.number:
                    continue
                if (arrays := unless_excused(check, make_arrays, tag)) is not None:
                    yield Seq(tag, arrays), done / count if count else None
        if count is not None and done < count:
            problem = f"expected {count} sequences in epoch {epoch}, but it ended after {done}."
            raise DataError(problem, dataset=self.name, tag=tags[done] if tags else None)
