"""Recording what a run prints, also from C libraries and child processes, without credentials."""

import contextlib
import functools
import importlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from toolkit._errors import contextmanager
from toolkit._files import write_atomically
from toolkit._libraries import Patches
from toolkit._secrets import (
    HIDDEN,
    MaskedArguments,
    in_variable,
    known_secrets,
    listeners,
    redact,
    redact_file,
    remember,
)
from toolkit.params import Params
from toolkit.params._api import secrets_of
from toolkit.runs._live import _tee

_OUTPUT_FLAGS = 1  # The index of `oflag` in a terminal's attributes.


@contextmanager
def recorded_output(log: Path) -> Iterator[None]:
    """Copy standard output and error to `log`. A terminal stays a terminal."""
    with contextlib.ExitStack() as stack:
        patches = Patches()
        stack.callback(patches.undo)
        patches.replace(os, "putenv", functools.partial(_putenv, os.putenv))
        _record_descriptors(log, stack)
        for name in ("stdout", "stderr"):
            _record_stream(name, log, stack)
        yield


def _putenv(original: Callable[[Any, Any], None], name: Any, value: Any) -> None:
    """Learn of credentials that are set later, as by `load_dotenv`. `os.environ` calls `putenv`."""
    original(name, value)
    remember(in_variable(os.fsdecode(name), os.fsdecode(value)))


def _hear_of_secrets(listener: Callable[[list[str]], None], stack: contextlib.ExitStack) -> None:
    listeners.append(listener)
    stack.callback(listeners.remove, listener)


def _record_descriptors(log: Path, stack: contextlib.ExitStack) -> None:
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    # One channel for one destination, so that the two streams stay in order.
    groups = [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]
    channels = [(group, *_channel(group[0])) for group in groups]
    routes = [(source, originals[group[0]]) for group, source, _ in channels]
    tee = subprocess.Popen(
        [sys.executable, "-I", "-S", _tee.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[descriptor for route in routes for descriptor in route],
        start_new_session=True,
        bufsize=0,
    )
    secrets = known_secrets(or_withheld=True)
    listening = _ask(tee, {"log": str(log), "routes": routes, "secrets": secrets})
    for group, source, sink in channels:
        for descriptor in group if listening else ():
            os.dup2(sink, descriptor)
        os.close(source)
        os.close(sink)

    @stack.callback
    def restore() -> None:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        _ask(tee, None)
        # It goes on copying for as long as a child of ours still has the other end.
        with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
            threading.Thread(target=_reap, args=[tee], daemon=True).start()

    _hear_of_secrets(functools.partial(_tell, tee), stack)


def _channel(descriptor: int) -> tuple[int, int]:
    """Return the two ends of a stand-in for `descriptor`."""
    if not os.isatty(descriptor):
        return os.pipe()
    source, sink = os.openpty()
    attributes = termios.tcgetattr(sink)
    attributes[_OUTPUT_FLAGS] &= ~termios.OPOST  # The real terminal converts line ends.
    termios.tcsetattr(sink, termios.TCSANOW, attributes)
    termios.tcsetwinsize(sink, termios.tcgetwinsize(descriptor))
    return source, sink


def _tell(tee: "subprocess.Popen[bytes]", message: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        if tee.stdin:
            tee.stdin.write(json.dumps(message).encode() + b"\n")


def _ask(tee: "subprocess.Popen[bytes]", request: object) -> bool:
    _tell(tee, request)
    return bool(tee.stdout and tee.stdout.read(1))


def _reap(tee: "subprocess.Popen[bytes]") -> None:
    with tee:
        tee.wait()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _record_stream(name: str, log: Path, stack: contextlib.ExitStack) -> None:
    stream = getattr(sys, name)
    if isinstance(stream, io.TextIOWrapper) and stream is getattr(sys, f"__{name}__"):
        # Lines that wait in a buffer would be lost with a killed process.
        stack.callback(_set_line_buffering, stream, stream.line_buffering)
        stream.reconfigure(line_buffering=True)
    else:
        writer = _tee.LogWriter(str(log), known_secrets())
        setattr(sys, name, stack.enter_context(contextlib.closing(_Copying(stream, writer))))
        stack.callback(setattr, sys, name, stream)
        _hear_of_secrets(writer.hide, stack)


def _set_line_buffering(stream: io.TextIOWrapper, is_on: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
        stream.reconfigure(line_buffering=is_on)


class _Copying:
    """Stands in for a stream that bypasses the process's descriptors, as a notebook's does."""

    def __init__(self, stream: TextIO, log: _tee.LogWriter) -> None:
        self._stream = stream
        self._log: _tee.LogWriter | None = log

    def write(self, text: str) -> int:
        if self._log is not None:
            self._log.feed(text.encode("utf-8", "backslashreplace"))
        return self._stream.write(text)

    def close(self) -> None:
        if self._log is not None:
            self._log.close()
            self._log = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def protect_secrets(
    tree: Params, overrides: Sequence[str], dir: str | os.PathLike[str] | None
) -> None:
    """Call this first at each start: Hydra has written its files even if the run is refused."""
    remember([*secrets_of(tree), *MaskedArguments([*sys.orig_argv[1:], *overrides]).secrets])
    if dir is None:
        return
    folder = Path(dir).expanduser().resolve()
    if "hydra.core.hydra_config" in sys.modules:
        for file in importlib.import_module("toolkit._integrations._hydra").saved_configs():
            if file.resolve().is_relative_to(folder):
                _redact_config(file)
    for handler in _file_handlers():
        if Path(handler.baseFilename).resolve().is_relative_to(folder):
            _redact_log(handler)


def _redact_config(file: Path) -> None:
    content = file.read_bytes()
    if (shown := redact_file(file.name, content)) != content:
        # Whoever runs this file again is then asked for the value, and does not get the mask.
        mask = rf"""(?m)(?<=[:-] )(['"]?){HIDDEN}\1$""".encode()
        write_atomically(file, re.sub(mask, b"???", shown))


def _file_handlers() -> set[logging.FileHandler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return {handler for handler in handlers if isinstance(handler, logging.FileHandler)}


def _redact_log(handler: logging.FileHandler) -> None:
    """Hide credentials in what was logged so far, and in all that is logged from now on."""
    vars(handler).setdefault("format", functools.partial(_redacted, handler.format))
    handler.acquire()
    try:
        file = Path(handler.baseFilename)
        text = os.fsdecode(file.read_bytes()) if file.is_file() else ""
        if (shown := redact(text)) != text:
            file.write_bytes(os.fsencode(shown))  # In place, since the handler has it open.
            if handler.stream:
                handler.stream.seek(0, io.SEEK_END)
    finally:
        handler.release()


def _redacted(format: Callable[[logging.LogRecord], str], record: logging.LogRecord) -> str:
    return redact(format(record))
