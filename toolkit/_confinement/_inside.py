"""What a confined process does itself: set up, and fork children that have layers of their own."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Iterator

from toolkit._confinement import _overlay
from toolkit._confinement._plan import VARIABLE, Plan, is_kernels, is_within, owner_of
from toolkit._confinement._redirect import (
    Redirection,
    mend_overlay,
    suspect_failed_commands,
    unchanged,
)
from toolkit._confinement._shadow import WRITING, Shadow
from toolkit._errors import ToolkitRuntimeError

_plan: Plan | None = None
_layer = ""
_redirection: Redirection | None = None


def set_up() -> None:
    global _plan, _layer, _redirection
    if _plan is None and VARIABLE in os.environ:
        _plan = Plan.read(os.environ[VARIABLE])
        _layer = _plan.current_layer()
        if _plan.has_overlay:
            mend_overlay(_plan)
        else:
            _redirection = Redirection(_plan, Shadow(_plan, _layer))
            _redirection.install()
        if _plan.remark():
            suspect_failed_commands(_plan)


def require_confined() -> Plan:
    """Also finish the setting up in a Python that has ignored `PYTHONPATH`, as with `-I`."""
    set_up()
    if _plan is None:
        raise ToolkitRuntimeError(f"This process is not confined: it has lost {VARIABLE}.")
    return _plan


def bring_back(folder: str) -> None:
    """Copy a real folder to its own place, where the program has removed it."""
    plan, folder = require_confined(), os.path.realpath(folder)
    os.makedirs(folder, exist_ok=True)
    with unchanged():
        if _redirection is None:  # A rank has not inherited the descriptor from its launcher.
            source, target = f"/proc/{owner_of(_layer)}/fd/{plan.real_root}{folder}", folder
        else:  # The guard leaves a path in /proc alone.
            source = f"/proc/self/root{folder}" if sys.platform == "linux" else folder
            target = _redirection.shadow.for_changing(folder)
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)


def can_branch() -> bool:
    """Tell whether a fork can be given its own copy of every file that is open for writing.

    A log, or an empty file that is a lock, can be opened again. A database or a memory map cannot.
    """
    plan = require_confined()
    if _redirection and _redirection.has_revealed_layer and plan.remark():
        return False  # Only the guard could keep a child's native code out of this layer.
    for descriptor, path, flags in _open_files(plan):
        is_database = flags & os.O_RDWR and os.fstat(descriptor).st_size
        if is_database or (flags & WRITING and path.endswith(" (deleted)")):
            return False
    with open("/proc/self/maps", "rb") as maps:
        shared = [os.fsdecode(line.split(None, 5)[-1]) for line in maps if b" rw-s " in line]
    return all(path.endswith("(deleted)\n") or is_kernels(path) for path in shared)


def fork_branch(*, quietly: bool = False) -> int | None:
    """Fork a child that sees what this process has written, and keeps its own writes to itself.

    The child may branch in its turn. Only the latest branch that is alive may be at work.

    Args:
        quietly: Run no `os.register_at_fork` hook, so that the child goes on as the same program.
            The process must have only one thread.

    Returns:
        What `os.fork` does, or None if no such child could be made.
    """
    plan, (hears, tells) = require_confined(), os.pipe()
    with unchanged():
        plan.switch_to(_layer)
    with warnings.catch_warnings(action="ignore"):  # Of threads, which the caller has judged.
        child: int = ctypes.PyDLL(None).fork() if quietly else os.fork()
    if child == 0:
        try:
            _branch(plan)
            os.write(tells, b"!")
        except BaseException:
            os._exit(1)
    os.close(tells)
    has_failed = child and not os.read(hears, 1)
    os.close(hears)
    if has_failed:
        if child > 0:
            os.waitpid(child, 0)
        with unchanged():
            plan.switch_to(_layer)
    return None if has_failed else child


def _branch(plan: Plan) -> None:
    global _layer
    files, folder, earlier = list(_open_files(plan)), os.getcwd(), _layer
    with unchanged():
        if _redirection is None:
            _layer = _overlay.enter(plan, earlier)
        else:
            _layer = plan.new_layer()
            _redirection.shadow = Shadow(plan, _layer)
            _redirection.shadow.create(earlier)
            _redirection.is_first_server = False
        plan.switch_to(_layer)
    os.chdir(folder)
    # Each is still the parent's file, and shares its offset. Writers first, which make the copies.
    for descriptor, path, flags in sorted(files, key=lambda file: not file[2] & WRITING):
        is_deleted = path.endswith(" (deleted)")
        again = os.open(f"/proc/self/fd/{descriptor}" if is_deleted else path, flags)
        with contextlib.suppress(OSError):
            os.lseek(again, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(again, descriptor, os.get_inheritable(descriptor))
        os.close(again)


def join_branch() -> None:
    """Share the layer of the latest branch, which another process has made."""
    global _layer
    plan = require_confined()
    with unchanged():
        _layer = plan.current_layer()
        if _redirection is not None:
            _redirection.shadow, _redirection.is_first_server = Shadow(plan, _layer), False
            return
        try:
            _overlay.join(owner_of(_layer))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESRCH):  # Or that process has ended.
                plan.note_denial(f"sharing files between ranks ({error})")
            os._exit(1)


def _open_files(plan: Plan) -> Iterator[tuple[int, str, int]]:
    """Yield the descriptor, path and flags of each of the program's files and folders."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            mode, path = os.fstat(descriptor).st_mode, os.readlink(f"/proc/self/fd/{descriptor}")
            is_ours = descriptor in (0, 1, 2, plan.real_root) or is_within(path, plan.shared)
            if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not (is_ours or is_kernels(path)):
                yield descriptor, path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW


def hide_own_frames(error: BaseException) -> None:
    """Make an error look as it would without the replaced functions."""
    entry, package = error.__traceback__, os.path.dirname(__file__)
    while entry is not None and (inner := entry.tb_next) is not None:
        file = inner.tb_frame.f_code.co_filename
        if is_within(file, package):
            entry.tb_next = inner.tb_next
        else:
            entry = inner
