"""Looking into a program's objects: without running their code, or running it under a guard.

Even `isinstance` can run a `__class__` property and `cls.__name__` a metaclass, so the functions
here go through `type()` and the interpreter's own descriptors.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import os
import re
import sys
import time
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

MISSING: Any = object()

_TYPE_FIELDS = vars(type)
_PLAIN_KEYS = (str, int, bool, bytes, float, type(None))
_VIEW_KEYS = (int, slice, type(None), type(Ellipsis))
_ARRAYS = ("numpy.ndarray", "torch.Tensor", "torch.Parameter")
_FIELD_DESCRIPTORS = ("member_descriptor", "_tuplegetter")


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` for concrete classes."""
    return issubclass(type(value), kinds)


def is_exactly(value: object, kinds: tuple[type, ...]) -> bool:
    kind = type(value)
    return type(kind) is type and kind in kinds


def type_field(cls: type, name: str) -> Any:
    """Read `__mro__`, `__dict__`, `__name__` and the like, past any metaclass."""
    return _TYPE_FIELDS[name].__get__(cls)


def module_of(cls: type) -> str:
    try:
        module = type_field(cls, "__module__")
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def class_name(value: object) -> str:
    return str(type_field(type(value), "__name__"))


def short_name(cls: type) -> str:
    """Name a class by its top package, wherever inside it is defined: `torch.Tensor`."""
    return f"{module_of(cls).partition('.')[0]}.{type_field(cls, '__name__')}"


def derives_from(value: object, *short_names: str) -> bool:
    return any(short_name(cls) in short_names for cls in type_field(type(value), "__mro__"))


def public_name(module: str, qualname: str) -> str:
    """Join a dotted name, without the toolkit's private modules, which may move."""
    return qualname if module in ("builtins", "") else without_private(f"{module}.{qualname}")


def exception_name(cls: type) -> str:
    """Name an exception class as Python does; one of our private ones goes by a public base."""
    for base in type_field(cls, "__mro__"):
        module, name = module_of(base), type_field(base, "__qualname__")
        is_private = without_private(module) != module
        if not is_private and (base is cls or module != "toolkit"):
            break
    return str(name) if module in ("__main__", "__mp_main__") else public_name(module, name)


def without_private(text: str) -> str:
    if "toolkit." not in text:
        return text
    return re.sub(r"\b(toolkit(?:\.[a-z]+)?)(?:\._[a-z]\w*)+", r"\1", text)


def defined_by(cls: type, name: str) -> type | None:
    """Return the class that gives `cls` its attribute `name`."""
    for base in type_field(cls, "__mro__"):
        if name in type_field(base, "__dict__"):
            return base  # type: ignore[no-any-return]
    return None


def class_attribute(cls: type, name: str) -> Any:
    base = defined_by(cls, name)
    return MISSING if base is None else type_field(base, "__dict__")[name]


def instance_dict(value: object) -> dict[str, Any]:
    descriptor = class_attribute(type(value), "__dict__")
    if is_exactly(descriptor, (types.GetSetDescriptorType, types.MemberDescriptorType)):
        found = _read_field(descriptor, value)  # A compiled class may refuse to show it.
        if type(found) is dict:
            return found
        if is_a(found, dict):
            return dict(dict.items(found))
    return {}


def fields(value: object) -> Mapping[str, Any]:
    """Return what an instance stores, in its slots and its dict."""
    slots = {
        name: found
        for cls in type_field(type(value), "__mro__")
        if "__slots__" in type_field(cls, "__dict__")
        for name, member in type_field(cls, "__dict__").items()
        if type(member) is types.MemberDescriptorType
        and (found := _read_field(member, value)) is not MISSING
    }
    return {**slots, **instance_dict(value)} if slots else instance_dict(value)


def attribute(owner: Any, name: str) -> Any:
    """Return `owner.name`, or MISSING if it is absent or only code could tell."""
    if is_a(owner, type):
        return _bind(class_attribute(owner, name), None)
    inherited = class_attribute(type(owner), name)
    if short_name(type(inherited)).partition(".")[2] in _FIELD_DESCRIPTORS:
        return _read_field(inherited, owner)
    if inherited is not MISSING and defined_by(type(inherited), "__set__"):
        return _gradient(owner) if name == "grad" else MISSING
    stored = instance_dict(owner).get(name, MISSING)
    if stored is not MISSING:
        return stored
    return _computed_attribute(owner, name) if inherited is MISSING else _bind(inherited, owner)


def item(owner: Any, key: Any) -> Any:
    """Return `owner[key]`, or MISSING if only code could tell. An absent item may also raise."""
    parts = key if type(key) is tuple else [key]
    if short_name(type(owner)) in _ARRAYS:  # These indices give a view, and so read nothing.
        return owner[key] if all(is_exactly(part, _VIEW_KEYS) for part in parts) else MISSING
    cls = defined_by(type(owner), "__getitem__")
    if cls is None or not all(is_exactly(part, _PLAIN_KEYS) for part in parts):
        return MISSING
    name = short_name(cls)
    if cls is dict:
        return dict.get(owner, key, MISSING)  # Not `__missing__`, which may insert.
    if name in ("builtins.list", "builtins.tuple", "collections.deque"):
        return class_attribute(cls, "__getitem__")(owner, key)
    if owner is os.environ or name in ("toolkit.Seq", "toolkit.Batch"):
        return owner[key]
    if cls is collections.UserDict or name == "transformers.BatchEncoding":
        return item(attribute(owner, "data"), key)
    if name in ("torch.Sequential", "torch.ModuleList") and type(key) is int:
        return list(instance_dict(owner)["_modules"].values())[key]
    if name in ("torch.ModuleDict", "torch.ParameterDict", "torch.ParameterList"):
        return _computed_attribute(owner, str(key))
    return MISSING


def _read_field(descriptor: Any, owner: object) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, TypeError):
        return MISSING


def _bind(found: Any, owner: object) -> Any:
    if is_exactly(found, (staticmethod, classmethod)):
        return found.__func__
    if is_exactly(found, (types.FunctionType, types.MethodDescriptorType)):
        return found if owner is None else types.MethodType(found, owner)
    is_descriptor = found is not MISSING and defined_by(type(found), "__get__")
    return MISSING if is_descriptor else found


def _computed_attribute(owner: Any, name: str) -> Any:
    """Find what the `__getattr__` of a well-known kind of object would."""
    cls = defined_by(type(owner), "__getattr__")
    if cls is None:
        return MISSING
    if derives_from(owner, "torch.Module"):
        tables = (instance_dict(owner).get(t, {}) for t in ("_parameters", "_buffers", "_modules"))
        return next((t[name] for t in tables if is_a(t, dict) and name in t), MISSING)
    if is_a(owner, dict):
        return dict.get(owner, name, MISSING)
    if short_name(cls) == "toolkit.Params":
        return getattr(owner, name, MISSING)
    return MISSING


def _gradient(tensor: Any) -> Any:
    is_plain = short_name(type(tensor)) in ("torch.Tensor", "torch.Parameter")
    return tensor.grad if is_plain and tensor.is_leaf else MISSING


# Calling a program's `__repr__` and the like, which may raise, print or never return.

_SECONDS_PER_CALL = 0.7
_SECONDS_PER_REPORT = 2.5

_guarded_threads: set[int] = set()
_calls_in_progress: set[object] = set()


class Unavailable(Exception):
    """The call gave no text; the message says why."""


class Guard:
    """Runs calls on a helper thread, and gives up on those that outlast the report's time."""

    def __init__(self, *, calls_program: bool = True) -> None:
        self.has_skipped = False
        self._calls_program = calls_program
        self._deadline = time.monotonic() + _SECONDS_PER_REPORT
        self._helper: _Helper | None = None
        self._stuck_classes: set[int] = set()

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def ask(self, function: Callable[[Any], object], value: object, *, vital: bool = False) -> str:
        """Like `call`, for the program's own code. A class that got stuck is not asked again."""
        if not self._calls_program or id(type(value)) in self._stuck_classes:
            self.has_skipped = True
            raise Unavailable("skipped")
        return self.call(function, value, vital=vital)

    def call(self, function: Callable[[Any], object], value: object, *, vital: bool = False) -> str:
        """Return the text of `function(value)`, or raise Unavailable.

        Where no thread can start (at shutdown, out of memory), only a `vital` call is made.
        """
        seconds = min(_SECONDS_PER_CALL, self.seconds_left() + (1.0 if vital else 0.0))
        self._helper = self._helper or _Helper.start()
        if seconds <= 0 or not (self._helper or vital):
            raise Unavailable("skipped")
        helper = self._helper
        outcome = helper.run(function, value, seconds) if helper else _attempt(function, value)
        if outcome is None:
            self._helper = None
            self._stuck_classes.add(id(type(value)))
            raise Unavailable("timed out")
        succeeded, text = outcome
        if not succeeded:
            raise Unavailable(text)
        return text

    def close(self) -> None:
        if self._helper:
            self._helper.stop()
            self._helper = None


def _attempt(function: Callable[[Any], object], value: object) -> tuple[bool, str]:
    try:
        return True, str.__str__(str(function(value)))  # A plain str, even from a subclass.
    except BaseException as error:
        return False, f"raised {type(error).__name__}"


class _Helper:
    """A bare thread: `threading` would list it, and would wait for a stuck one at exit."""

    def __init__(self) -> None:
        self._asked, self._answered = _thread.allocate_lock(), _thread.allocate_lock()
        self._asked.acquire()
        self._answered.acquire()
        self._job: tuple[Callable[[Any], object], object] | None = None
        self._outcome = (False, "")
        self._ident = _thread.start_new_thread(self._serve, ())

    @classmethod
    def start(cls) -> _Helper | None:
        if sys.is_finalizing() or _thread.get_ident() in _guarded_threads:
            return None
        try:
            return cls()
        except (RuntimeError, MemoryError):
            return None

    def run(
        self, function: Callable[[Any], object], value: object, seconds: float
    ) -> tuple[bool, str] | None:
        self._job = function, value
        _calls_in_progress.add(self)
        for stream in _STREAMS:
            stream.put_in_place()
        try:
            self._asked.release()
            if self._answered.acquire(timeout=seconds):
                return self._outcome
            self._interrupt()
            return None
        finally:
            self._job = None
            _calls_in_progress.discard(self)
            if not _calls_in_progress:
                for stream in _STREAMS:
                    stream.take_away()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._asked.release()

    def _serve(self) -> None:
        ident = _thread.get_ident()
        _guarded_threads.add(ident)
        try:
            while self._asked.acquire() and self._job:
                self._outcome = _attempt(*self._job)
                self._answered.release()
        finally:
            _guarded_threads.discard(ident)

    def _interrupt(self) -> None:
        """End a busy loop, which would otherwise slow down a program that goes on."""
        self._job = None
        with contextlib.suppress(ImportError, AttributeError):
            import ctypes

            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(self._ident), ctypes.py_object(SystemExit))
        self.stop()
        self._answered.acquire(timeout=0.05)


class _FilteredStream:
    """Stands in for stdout or stderr during a call, and drops only what helpers write."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._stream: Any = None

    def put_in_place(self) -> None:
        stream = getattr(sys, self._name, None)
        if stream is not self and stream is not None:
            self._stream = stream
            setattr(sys, self._name, self)

    def take_away(self) -> None:
        if getattr(sys, self._name, None) is self:
            setattr(sys, self._name, self._stream)

    def write(self, text: str) -> object:
        return len(text) if _thread.get_ident() in _guarded_threads else self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


# Never freed: `print` in another thread holds no reference of its own to the stream.
_STREAMS = _FilteredStream("stdout"), _FilteredStream("stderr")
