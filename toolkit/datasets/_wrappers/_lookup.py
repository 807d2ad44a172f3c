"""Finding a child's sequences by tag."""

import functools

import numpy as np

from toolkit._errors import ToolkitError
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError
from toolkit.datasets._files import FilePath
from toolkit.datasets._spec import Array, Indices
from toolkit.datasets._tags import MISSING, TagIndex, decode_tags, sample_tags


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
            error.add_note(f"Dataset {self._dataset!r} needs to look up tags in {self._place}")
            raise

    @functools.cached_property
    def index(self) -> TagIndex:
        return TagIndex(self.tags)

    def find(self, wanted: Array, asker: str) -> Indices:
        """Return where each tag is. `asker` names where the wanted tags come from."""
        found = self.index.find(wanted)
        if len(missing := wanted[np.flatnonzero(found == MISSING)]):
            raise DataError(
                f"expected every tag of {asker} in {self._place}, but {len(missing)} of "
                f"{len(wanted)} are missing there: "
                f"{sample_tags(decode_tags(missing[:3]), len(missing))}. It has the tags "
                f"{sample_tags(decode_tags(self.tags[:3]), len(self.tags))}.",
                dataset=self._dataset,
                file=self._file,
                tag=missing[0].decode(),
            )
        return found
