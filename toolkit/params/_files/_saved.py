"""A saved `.txt` or `.pb`, ours or Lingvo's."""

from toolkit.params._files._config_file import ConfigFile
from toolkit.params._tree._node import Tree


def read_saved(source: ConfigFile) -> Tree:
    if source.suffix == ".pb":
        from toolkit.params._formats._proto._reader import from_bytes

        tree: Tree = from_bytes(source.data(), str(source.file))
        return tree
    from toolkit.params._formats._lingvo._dump import read_dump
    from toolkit.params._formats._lingvo._syntax import normalize
    from toolkit.params._formats._lossless._reader import is_lossless, read_lossless

    text = normalize(source.text())
    return (read_lossless if is_lossless(text) else read_dump)(text, str(source.file))
