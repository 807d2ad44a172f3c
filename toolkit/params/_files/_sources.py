"""The kinds of config file, and how each is read."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from toolkit._errors import (
    ToolkitAttributeError,
    ToolkitError,
    ToolkitFileNotFoundError,
    ToolkitTypeError,
    ToolkitValueError,
)
from toolkit._suggest import did_you_mean
from toolkit.params._files._code import RUN_RECORD, Code
from toolkit.params._files._modules import import_file
from toolkit.params._params import Params
from toolkit.params._tree._limits import MAX_SAVED_BYTES, MAX_TYPED_BYTES
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._tree._values import leaves

TYPED_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
SAVED_SUFFIXES = (".txt", ".pb")
_RUN_FILES = ("params.pb", "params.txt")


def split_config(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the file of `FILE` or `FILE.py:function`, and the function if one is named."""
    name = os.fspath(path)
    head, _, tail = name.rpartition(":")
    if head.lower().endswith(".py") and not os.path.exists(name):
        return Path(head).expanduser(), tail
    return Path(name).expanduser(), None


class Source:
    """A config file that exists."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file, function = split_config(path)
        self.function = "config" if function is None else function
        self.file = _existing_file(file)
        self.suffix = self.file.suffix.lower()
        if self.suffix not in (".py", *TYPED_SUFFIXES, *SAVED_SUFFIXES):
            raise ToolkitValueError(
                f"{self.file} is of no known kind. "
                "A config is a .py, .yaml, .json, .toml, .txt or .pb file, or a run's folder."
            )
        folder = self.file.absolute().parent
        is_of_run = self.file.name in _RUN_FILES and (folder / RUN_RECORD).is_file()
        self.runs = [folder] if is_of_run else []

    def read(self) -> Params:
        if self.suffix == ".py":
            with _naming_the_line(self.file):
                return self._call(import_file(self.file))
        if self.suffix in TYPED_SUFFIXES:
            from toolkit.params._formats._documents._compose import Composition

            return Composition(self).tree()
        tree = self._read_saved()
        if self.runs:
            code = Code(self.runs)
            for _, node in tree._node.walk():
                for _, leaf in leaves(node.values):
                    if isinstance(leaf, Placeholder):
                        leaf.code = code
        return tree

    def _read_saved(self) -> Params:
        if self.suffix == ".pb":
            from toolkit.params._formats._proto._reader import from_bytes

            return from_bytes(self._bytes(), str(self.file))
        from toolkit.params._formats._lingvo._dump import read_dump
        from toolkit.params._formats._lingvo._syntax import normalize
        from toolkit.params._formats._lossless._reader import is_lossless, read_lossless

        text = normalize(self.text())
        return (read_lossless if is_lossless(text) else read_dump)(text, str(self.file))

    def import_code(self) -> ModuleType | None:
        if self.suffix == ".py":
            return import_file(self.file)
        if self.suffix in TYPED_SUFFIXES:
            from toolkit.params._formats._documents._compose import Composition

            composition = Composition(self)
            composition.code.load(composition.imports)
        else:
            Code(self.runs).load()
        return None

    def text(self) -> str:
        data = self._bytes()
        try:
            # Other CRs are left to the readers: in Lingvo's text they can be part of a string.
            return data.decode("utf-8-sig").replace("\r", "\r" if b"\n" in data else "\n")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ToolkitValueError(
                f"{self.file}:{line}: the file is not UTF-8. Save it again with that encoding."
            ) from None

    def _bytes(self) -> bytes:
        limit = MAX_TYPED_BYTES if self.suffix in TYPED_SUFFIXES else MAX_SAVED_BYTES
        size = self.file.stat().st_size
        if size == 0:
            raise ToolkitValueError(f"{self.file} is empty.")
        if size > limit:
            raise ToolkitValueError(f"{self.file} is larger than the limit of {limit >> 20} MiB.")
        try:
            return self.file.read_bytes()
        except OSError as error:
            raise ToolkitValueError(f"Cannot read {self.file}: {error.strerror}.") from None

    def _call(self, module: ModuleType) -> Params:
        function = getattr(module, self.function, None)
        if not callable(function):
            own = [
                name
                for name, value in vars(module).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            hint = (
                did_you_mean(self.function, own) or f" Its functions: {', '.join(own) or 'none'}."
            )
            raise ToolkitAttributeError(
                f"{self.file} has no function {self.function}() that returns the config.{hint}"
            )
        tree = function()
        if not isinstance(tree, Params):
            raise ToolkitTypeError(
                f"{self.function}() in {self.file} should return a tree, such as "
                f"params.of(train, ...); found {type(tree).__name__}."
            )
        # The module is loaded once, and may hand out the same nodes again.
        return tree.Copy()


@contextlib.contextmanager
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


def _existing_file(path: Path) -> Path:
    if path.is_dir():
        file = next((path / name for name in _RUN_FILES if (path / name).is_file()), None)
        if file is None:
            raise ToolkitFileNotFoundError(
                f"{path} is not a run's folder: it has no {' or '.join(_RUN_FILES)}."
            )
        return file
    if not path.is_file():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise ToolkitFileNotFoundError(
            f"There is no config file {str(path)!r}.{did_you_mean(path.name, siblings)}"
        )
    return path
