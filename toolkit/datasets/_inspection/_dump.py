"""Any dataset as an HDF file."""

from toolkit.datasets._bytes import FilePath
from toolkit.datasets._hdf._writer import HDFWriter
from toolkit.datasets._inspection._selection import Selection, Tick


def dump(selection: Selection, path: FilePath, tick: Tick, *, overwrite: bool) -> int:
    """Write the sequences with their tags and types, and return their number."""
    count = 0
    with HDFWriter(path, selection.dataset.spec or None, overwrite=overwrite) as writer:
        for seq in selection.read(tick):
            writer.write(seq.tag, seq)
            count += 1
    return count
