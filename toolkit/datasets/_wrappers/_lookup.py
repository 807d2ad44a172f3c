"""Finding a child's sequences by tag."""

import functools

from toolkit._errors import ToolkitError, add_note
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._bytes import FilePath
from toolkit.datasets._core._tags import TagIndex
from toolkit.datasets._dataset import Dataset


class Lookup:
    """Tags that a wrapper needs to find, and the error for those that are not there.

    Args:
        tags: A child, whose tags are read at first use, or a list of tags.
        place: Names them in an error.
    """

    def __init__(
        self, tags: Dataset | Array, place: str, *, dataset: str, file: FilePath | None = None
    ) -> None:
        self._source = tags
        self._place = place
        self._dataset = dataset
        self._file = file

    @functools.cached_property
    def tags(self) -> Array:
        if not isinstance(self._source, Dataset):
            return self._source
        try:
            return self._source._stored_rows().tag_array()
        except ToolkitError as error:
            add_note(error, f"Dataset {self._dataset!r} needs to look up tags in {self._place}")
            raise

    @functools.cached_property
    def index(self) -> TagIndex:
        return TagIndex(self.tags)

    def find(self, wanted: Array, asker: str) -> Indices:
        """Return where each tag is. `asker` names where the wanted tags come from."""
        return self.index.require(
            wanted, of=asker, within=self._place, dataset=self._dataset, file=self._file
        )
