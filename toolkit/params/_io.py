"""Opening and saving a config, whatever kind of file it is in."""

import os

from toolkit.params._params import Params


def load(path: str | os.PathLike[str], *overrides: str) -> Params:
    """Read a config, and apply `"key=value"` overrides.

    Args:
        path: A `.py` file, whose `config()` is called (`file.py:large` calls `large()`); a `.yaml`,
            `.json` or `.toml` file; a saved `.txt` or `.pb`, ours or Lingvo's; or a run's folder.
            Only a `.py` file runs code.
        *overrides: As for `Params.Override`. A file with a `defaults` list takes Hydra's too.
    """
    from toolkit.params._files._config_file import ConfigFile
    from toolkit.params._files._opening import read_config

    found, rest = read_config(ConfigFile(path), overrides)
    tree: Params = found
    return tree.Override(*rest)


def save(tree: Params, path: str | os.PathLike[str]) -> None:
    """Write every setting, exactly: to a `.txt`, or to a `.pb`, which also holds the origins.

    If a value cannot be saved, such as a lambda, the error names its key and nothing is written.
    """
    from toolkit.params._files._save import save_exactly

    save_exactly(tree, path)
