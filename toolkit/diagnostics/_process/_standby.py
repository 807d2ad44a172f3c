"""The last resort against a `__repr__` that holds the GIL or crashes.

No thread can interrupt such a call. So another process waits with a report that was made without
calling the program, and a timer in C ends this one if it was dying anyway.
"""

import contextlib
import faulthandler
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

_SECONDS = 4.5
_WAIT_THEN_PRINT = """
import select, sys
text = sys.stdin.buffer.read(int(sys.argv[1]))
select.select([sys.stdin], [], [], float(sys.argv[2]))
sys.stderr.buffer.write(text)
"""


@contextlib.contextmanager
def standing_by(text: str, *, exits: bool) -> Iterator[None]:
    """If the block overruns, print `text` to stderr and, with `exits`, end with status 1."""
    data = text.encode()
    command = [sys.executable, "-I", "-S", "-c", _WAIT_THEN_PRINT, str(len(data)), str(_SECONDS)]
    with (
        open(os.devnull, "w") as nowhere,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere) as printer,
        _stdout_to(nowhere.fileno()),
    ):
        try:
            if printer.stdin:
                printer.stdin.write(data)
                printer.stdin.flush()
            if exits:
                faulthandler.dump_traceback_later(_SECONDS + 1, file=nowhere, exit=True)
            yield
        finally:
            if exits:
                faulthandler.cancel_dump_traceback_later()
            printer.kill()


@contextlib.contextmanager
def _stdout_to(descriptor: int) -> Iterator[None]:
    """Also silence a repr that writes past `sys.stdout`, unless a thread may have more to say."""
    if threading.active_count() > 1:
        yield
        return
    _flush_stdout()
    kept = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        _flush_stdout()
        os.dup2(kept, 1)
        os.close(kept)


def _flush_stdout() -> None:
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(Exception):
            if stream:
                stream.flush()
