"""All that a cached dataset's sequences may depend on: its code and values, and files.

The digest is the same in every process. It goes through an object as pickling would, and into the
user's functions and classes: their code, and the variables and attributes that the code names. A
library counts by its version and its source. The files are found while the cache is filled.
"""

import contextlib
import copyreg
import dis
import functools
import glob
import hashlib
import importlib
import itertools
import json
import mmap
import os
import re
import stat
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, ClassVar, TypeVar

import numpy as np

from toolkit._errors import contextmanager
from toolkit._libraries import library_of
from toolkit.datasets._base._spec import Seq
from toolkit.datasets._bytes._cache import CacheEntry, cache_root
from toolkit.datasets._bytes._files import PinnedFile
from toolkit.datasets._dataset import Dataset

# Path -> its size and time of modification.
Stamps = dict[str, list[int]]
Value = TypeVar("Value")

_MOST_FILES_OF_A_LIBRARY = 200
_SECONDS_WITHOUT_A_NEW_NAME = 0.25
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc", ".so")  # The digest covers the code that counts.
_FILE_NAME = re.compile(r"[^\n\0]{1,1024}\.\w{1,12}")
_NAME_ENDING = re.compile(r"[\w-]*\.\w{1,12}")
_CLASS_MACHINERY = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "_abc_impl"}
_CLASS_MACHINERY |= {"__slotnames__", "__annotations__", "__dataclass_fields__", "__module__"}
_CLASS_MACHINERY |= {"__dataclass_params__", "__annotate_func__", "__annotations_cache__"}


class Provenance:
    """The `digest` of a value.

    Attributes:
        holds_files: Whether an open file is part of it.
        versions: Of the data files that it holds.
    """

    def __init__(self, value: object) -> None:
        self.holds_files = False
        self._is_near_code = True
        self._names: set[str] = set()
        self._folders = {os.curdir}
        self._endings: set[str] = set()
        self.versions: list[Any] = []
        self._hash = hashlib.sha256()
        # Holds on to each object, so that no other one gets its id.
        self._seen: dict[int, tuple[int, object]] = {}
        _source_digest.cache_clear()  # A notebook may have installed and reloaded a library.
        self._add(value)
        self.digest = self._hash.hexdigest()

    def files(self) -> Iterator[str]:
        """Yield those that it names or may name as `f"{folder}/{id}.png"`, for native code."""
        yield from map(os.path.abspath, self._names)
        for folder in filter(os.path.isdir, self._folders if self._endings else ()):
            start = os.path.join(glob.escape(os.path.abspath(folder)), "*")
            yield from (path for ending in self._endings for path in glob.glob(start + ending))

    def _write(self, kind: str, content: Any = b"") -> None:
        self._hash.update(f"{kind}:{len(content)}:".encode())
        self._hash.update(content)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind is str or isinstance(value, os.PathLike):
            text = os.fsdecode(value)
            self._write(kind.__name__, text.encode(errors="backslashreplace"))
            if kind is not str or _FILE_NAME.fullmatch(text):
                self._names.add(text)
            if self._is_near_code and 0 < len(text) < 256:
                self._folders.update([text, os.path.dirname(text)])
        elif kind in (int, float, complex, bool, types.NoneType, types.EllipsisType):
            self._write("value", repr(value).encode())
        elif kind in (bytes, bytearray):
            self._write("bytes", value)
        elif kind is tuple:
            self._add_all("tuple", value)
        elif id(value) in self._seen:
            self._write(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            # Text in lists and arrays is data, of which there is too much to try as folders.
            was_near_code, self._is_near_code = self._is_near_code, kind not in (list, np.ndarray)
            self._add_all(kind.__qualname__, self._parts(value))
            self._is_near_code = was_near_code

    def _add_all(self, kind: str, parts: Any) -> None:
        self._write(kind)
        for part in parts:
            self._add(part)
        self._write("end")

    def _parts(self, value: Any) -> Any:
        if type(value) is list:
            return value
        if type(value) in (dict, types.MappingProxyType):
            return value.items()
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            return _definition(value)
        if isinstance(value, types.CodeType):
            self._endings.update(_name_endings(value))
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return value.co_code, value.co_consts, value.co_names, arguments
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if isinstance(value, PinnedFile):
            self.versions.append(value.identity)
            return (repr(value.identity).encode(),)
        if isinstance(value, CacheEntry):
            return (value.folder.name,)
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            return value.filename, value.offset, value.shape, value.strides, str(value.dtype)
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return (value.tolist(),)
            self._write("array", np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return value.shape, str(value.dtype), getattr(value, "mask", None)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)  # Its pickle holds an address.
            return tuple(value.shape), str(value.dtype), flat.view(torch.uint8).numpy()
        try:
            return list(_reduced(value))
        except TypeError:
            name = getattr(value, "filename", None) or getattr(value, "name", None)
            if not isinstance(name, str | os.PathLike) or not os.path.isfile(name):
                raise
        self.holds_files = True
        return (Path(name),)


def _name_endings(code: types.CodeType) -> Iterator[str]:
    """Yield the last part of each file name that the code puts together, such as ".png"."""
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        is_joined = first.opname == "LOAD_CONST" and second.opname in ("BUILD_STRING", "BINARY_OP")
        if is_joined and isinstance(first.argval, str) and _NAME_ENDING.fullmatch(first.argval):
            yield first.argval


def _reduced(value: Any) -> Iterator[object]:
    reduce: Any = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # Known by name, as a function behind `functools.cache` is.
        yield from (reduced, _version(getattr(value, "__module__", None)))
        yield getattr(value, "__wrapped__", None)
        return
    make, arguments, state, items, pairs = [*tuple(reduced), None, None, None][:5]
    if isinstance(state, dict):
        state = {name: part for name, part in state.items() if _matters(value, name)}
        if _is_of_transformers(value) and hasattr(state.get("_tokenizer"), "to_str"):
            # Each call of the tokenizer sets these two anew, from its arguments.
            unset = {"truncation": None, "padding": None}
            settings = json.loads(state["_tokenizer"].to_str()) | unset
            state["_tokenizer"] = json.dumps(settings, sort_keys=True)
    yield from (type(value), make, arguments, state, list(items or ()), list(pairs or ()))


def _is_of_transformers(value: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(value).__mro__)


def _matters(owner: object, name: object) -> bool:
    """Leave out what we work out from the rest, which would tell only how it has been used."""
    member = getattr(type(owner), str(name), None)
    if isinstance(member, functools.cached_property):
        return not member.func.__module__.startswith("toolkit.")
    if isinstance(owner, Dataset):  # These change no sequence.
        return name not in ("_order_options", "_checked_epoch", "_is_built")
    return not (name in ("cache", "deprecation_warnings") and _is_of_transformers(owner))


def _definition(value: Any) -> Iterator[object]:
    is_module = isinstance(value, types.ModuleType)
    module = value.__name__ if is_module else value.__module__
    yield module if is_module else value.__qualname__
    is_function = isinstance(value, types.FunctionType)
    if is_function:  # Also a library's: it may be a decorator's wrapper around the user's.
        is_users = not is_library(value.__globals__.get("__name__"))
        if is_users or "<locals>" in value.__code__.co_qualname:
            yield from _enclosed(value)
        if is_users:
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
            yield from _named_values(value)
            return
    if is_library(module) or is_function:
        yield module, _version(module)
    elif not is_module:
        yield value.__bases__
        for name, member in vars(value).items():
            if name not in _CLASS_MACHINERY and not isinstance(member, types.MemberDescriptorType):
                yield name, member


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield cell.cell_contents


def _named_values(function: types.FunctionType) -> Iterator[object]:
    """Yield the globals that a function names, and what it names in the user's other modules."""
    instructions = list(_instructions(function.__code__))
    names = {each.argval for each in instructions if each.opcode in dis.hasname}
    used = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    found = [function.__globals__[name] for name in sorted(used & function.__globals__.keys())]
    found += _enclosed(function)
    for each in instructions:
        if each.opname == "IMPORT_NAME":
            found += _imported(each.argval, function.__globals__.get("__package__"))
    if names & {"environ", "getenv"}:
        texts = [*(each.argval for each in instructions if each.opname == "LOAD_CONST"), *found]
        yield [os.environ.get(text) for text in texts if type(text) is str and text.isidentifier()]
    modules = set()
    for value in found:  # The list grows on the way.
        yield value
        if isinstance(value, types.ModuleType) and value not in modules:
            modules.add(value)
            if not is_library(value.__name__):
                found += [vars(value)[name] for name in sorted(names & vars(value).keys())]


def _imported(name: str, package: str | None) -> list[object]:
    """Return the module of an `import` inside a function, which may be a relative one."""
    for candidate in (name, *([f"{package}.{name}".rstrip(".")] if package else [])):
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(candidate)
            return [sys.modules[candidate.partition(".")[0]], sys.modules[candidate]]
    return []


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if file := getattr(sys.modules.get(module or ""), "__file__", None):
        return top != "__main__" and bool(library_of(file))
    return top == "toolkit" or top in sys.stdlib_module_names


def _version(module: str | None) -> tuple[str, str]:
    """Code that is installed again often keeps its version, so its source counts too."""
    top = (module or "").partition(".")[0]
    version = str(getattr(sys.modules.get(top), "__version__", ""))
    if not module or top == "toolkit" or top in sys.stdlib_module_names or not is_library(module):
        return version, ""
    return version, _source_digest(module, top)


@functools.cache
def _source_digest(module: str, top: str) -> str:
    """Cover all of a small library, and of a large one the module that is named."""
    found = (Path(folder).rglob("*.py") for folder in getattr(sys.modules[top], "__path__", ()))
    files = list(itertools.islice(itertools.chain(*found), _MOST_FILES_OF_A_LIBRARY))
    if not 0 < len(files) < _MOST_FILES_OF_A_LIBRARY:
        files = [Path(sys.modules[module].__file__ or "")]
    sources = [file for file in sorted(files) if file.suffix == ".py" and file.is_file()]
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, sources))).hexdigest()


def stamps_of(paths: Iterable[str]) -> Stamps:
    """Leave out what is not an ordinary file."""
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                stamps[path] = [status.st_size, status.st_mtime_ns]
    return stamps


class FileTracer:
    """Finds the files that code reads.

    Python tells of those that it opens. The names of those that native code opens pass through its
    variables first. Looking at these is slow, so it ends after a while without a new name.
    """

    _active: ClassVar[list["FileTracer"]] = []

    def __init__(self) -> None:
        self._names_seen: set[str] = set()
        self._idle_seconds = 0.0
        _hook_open()

    def trace(
        self, read: Callable[[int], Value], indices: range
    ) -> tuple[list[Value], Stamps, Stamps]:
        """Return the results, the files that were opened only to read, and those only named."""
        self._read, self._named, self._written = Stamps(), Stamps(), set[str]()
        # What is in the toolkit's own cache is named after its content, and comes and goes.
        self._ignored = *_NOT_DATA, f"{cache_root()}{os.sep}"
        self._active.append(self)
        try:
            results = [self._call(read, index, always=index == indices[0]) for index in indices]
        finally:
            self._active.remove(self)
        inputs = filter(os.path.exists, self._read.keys() - self._written)
        return results, {path: self._read[path] for path in inputs}, self._named

    def _call(self, read: Callable[[int], Value], index: int, *, always: bool) -> Value:
        if not always and self._idle_seconds > _SECONDS_WITHOUT_A_NEW_NAME:
            return read(index)
        values: list[str | os.PathLike[str]] = []
        started = time.monotonic()
        with profiling(functools.partial(_note_text, values)):
            result = read(index)
        self._idle_seconds += time.monotonic() - started
        names = set(filter(_FILE_NAME.fullmatch, set(map(os.fsdecode, values)))) - self._names_seen
        self._names_seen |= names
        paths = set(map(os.path.abspath, names)) - self._read.keys() - self._written
        if new := stamps_of(filter(self._may_be_data, paths)):
            self._named |= new
            self._idle_seconds = 0.0
        return result

    def _may_be_data(self, path: str) -> bool:
        return not path.startswith(self._ignored) and not path.endswith(_CODE)

    def _note_open(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_CREAT):
            self._written.add(path)
        elif path not in self._read and self._may_be_data(path):
            self._read |= stamps_of([path])


@functools.cache
def _hook_open() -> None:
    """An audit hook cannot be removed, so a process gets only one."""
    active = FileTracer._active

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            active[-1]._note_open(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])

    sys.addaudithook(hear)


def _note_text(values: list[Any], frame: types.FrameType, event: str, result: object) -> None:
    if event != "return" or str(frame.f_globals.get("__name__")).startswith("toolkit."):
        return
    held: list[Any] = [result, *frame.f_locals.values()]
    for value in held:  # The list grows on the way.
        if issubclass(kind := type(value), str | PurePath):
            values.append(value)
        elif kind is Seq:
            held += value.values()
        elif issubclass(kind, np.ndarray) and value.dtype.hasobject and value.size == 1:
            held.append(value.item())


@contextmanager
def profiling(note: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    """Have Python call `note` at each call and return, unless a profiler has that place."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
