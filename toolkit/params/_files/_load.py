"""Opening a config, whatever kind of file it is in."""

import os
from types import ModuleType

from toolkit.params._params import Params


def load(path: str | os.PathLike[str], *overrides: str) -> Params:
    """Read a config, and apply `"key=value"` overrides.

    Args:
        path: A `.py` file, whose `config()` is called (`file.py:large` calls `large()`); a `.yaml`,
            `.json` or `.toml` file; a saved `.txt` or `.pb`, ours or Lingvo's; or a run's folder.
            Only a `.py` file runs code.
        *overrides: As for `Params.Override`.
    """
    from toolkit.params._files._sources import Source

    return Source(path).read().Override(*overrides)


def import_config(path: str | os.PathLike[str]) -> ModuleType | None:
    """Make what a config defines and registers available, without calling its `config()`."""
    from toolkit.params._files._sources import Source

    return Source(path).import_code()
