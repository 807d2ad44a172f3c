"""The dataset of RETURNN's HDF files."""

import os
from collections.abc import Iterable
from typing import Any

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._files import FilePath
from toolkit.datasets._hdf._rows import HDFRows


class HDFDataset(Dataset):
    """Sequences from HDF files, as RETURNN and `HDFWriter` write them.

    Opening reads the types, lengths and tags, and none of the data. The files must not change
    while the dataset is in use; if one does, the next read raises a `DataError`.

    Args:
        files: One path or several, chained in this order. The first file fixes the keys and their
            types; further keys in later files are ignored.
    """

    files: tuple[str, ...]

    def __init__(
        self,
        files: FilePath | Iterable[FilePath],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        try:
            paths = [files] if isinstance(files, str | os.PathLike) else files
            self.files = tuple(os.fsdecode(path) for path in paths)
        except TypeError:
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: expected `files` to be a path or a list of paths, "
                f"found {files!r}."
            ) from None
        if not self.files:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected at least one path in `files`, found none. "
                "If they come from a pattern, check that it matches."
            )
        self._corpus = HDFRows(self.files, self.name)
