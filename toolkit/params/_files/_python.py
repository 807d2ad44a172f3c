"""A `.py` config, whose function returns the tree."""

import inspect
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from toolkit._errors import ToolkitAttributeError, ToolkitError, ToolkitTypeError, contextmanager
from toolkit._suggest import did_you_mean
from toolkit.params._files._config_file import ConfigFile
from toolkit.params._targets._modules import import_file
from toolkit.params._tree._node import Tree


def read_python(source: ConfigFile) -> Tree:
    with _naming_the_line(source.file):
        tree = _call(source, import_file(source.file))
    return tree


def _call(source: ConfigFile, module: ModuleType) -> Tree:
    function = getattr(module, source.function, None)
    if not callable(function):
        defined = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        hint = (
            did_you_mean(source.function, defined)
            or f" Its functions: {', '.join(defined) or 'none'}."
        )
        raise ToolkitAttributeError(
            f"{source.file} has no function {source.function}() that returns the config.{hint}"
        )
    tree = function()
    if not isinstance(tree, Tree):
        raise ToolkitTypeError(
            f"{source.function}() in {source.file} should return a tree, such as "
            f"params.of(train, ...); found {type(tree).__name__}."
        )
    # The module is loaded once, and may hand out the same nodes again.
    own: Tree = tree.Copy()  # type: ignore[attr-defined]
    return own


@contextmanager
def _naming_the_line(file: Path) -> Iterator[None]:
    """Our errors are printed without a traceback, so they have to say where the config stopped."""
    try:
        yield
    except ToolkitError as error:
        path, frames = str(file.resolve()), traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == path]
        if lines and path not in str(error) and len(error.args) == 1:
            error.args = (f"{path}:{lines[-1]}: {error.args[0]}",)
        raise
