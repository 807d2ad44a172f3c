"""The environment's variables that the user's own code reads. They are settings like any other."""

import contextlib
import dis
import functools
import os
import re
import shlex
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from toolkit._libraries import Patches, library_of
from toolkit._logging import log
from toolkit._secrets import HIDDEN, hide_known, in_variable, is_secret_setting, withheld
from toolkit.diagnostics._api import printable
from toolkit.runs._participants._participant import Attempt, EndEvent, Participant
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._inputs import read_data
from toolkit.runs._store._metrics import LineFile

# These tell where and as what a process runs. A replay has its own.
OF_THE_MOMENT = re.compile(
    r"RANK$|WORLD_SIZE|MASTER_|_VISIBLE_DEVICES|^(_|SHLVL|(OLD)?PWD|TMPDIR|HOSTNAME)$"
    r"|^(TOOLKIT|TORCHELASTIC|SLURM(?!_ARRAY_TASK_ID)|SRUN|SUBMITIT|PMI|PMIX|OMPI|ROLE|GROUP)_"
)
_OF_THE_USER = {"HOME", "USER", "LOGNAME", "PATH", "PYTHONPATH", "SHELL", "TERM", "DISPLAY"}
_NAME = r"""["'](\w+)["']|(?:\$\{?|env:)(\w+)"""
_ON_THE_WAY = ("getenv", "get", "__contains__", "pop", "setdefault")  # Not `items` or `copy`.


class Environment(Participant):
    """Notes their values as rank 0 was started with them, in `data.jsonl`.

    A program may read one before its run begins, or through a library, so a name that stands in its
    source counts too.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._notes, self._patches = LineFile(attempt.folder.data), Patches()
        self._is_compiling: Callable[[], bool] = bool
        self._unread: dict[str, str | None] = {
            name: value
            for name, value in (os.environ.items() if attempt.rank == 0 else ())
            if not (name in _OF_THE_USER or OF_THE_MOMENT.search(name))
        }

    def start(self) -> None:
        if self.attempt.rank > 0:
            return
        tell_of_changed_variables(self.attempt.folder)
        for name in read_data(self.attempt.folder).variables:  # A resume may lack one.
            self._unread.setdefault(name, None)
            self._note(name)
        kind, unread = type(os.environ), self._unread
        original = kind.__getitem__

        @functools.wraps(original)
        def read(environment: Any, name: str) -> Any:
            value = original(environment, name)
            if (
                not self._is_compiling()
                and name in unread
                and _is_asked_for_by_user(sys._getframe(1))
            ):
                self._note(name)
            return value

        self._patches.on_import(["torch"], self._meet_torch)
        self._patches.replace(kind, "__getitem__", read)

    def search(self, text: str) -> None:
        """Note the variables that a source file names, or whose prefix it does, as in `"APP_"`."""
        for match in re.finditer(_NAME, text):
            word = match[1] or match[2]
            is_prefix = word.endswith("_") and word.isupper()
            for name in [n for n in self._unread if n.startswith(word)] if is_prefix else [word]:
                if value := self._unread.get(name):  # As in `password = os.getenv("DB")`.
                    line = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
                    keys = re.findall(r"(\w+)\W* ?[=:]|(--[\w-]+)", line)
                    is_secret = any(is_secret_setting("".join(key), value) for key in keys)
                    self._unread[name] = HIDDEN if is_secret else value
                self._note(name)

    def end(self, event: EndEvent) -> None:
        """An observed program's settings keep their `${oc.env:NAME}`."""
        if self.attempt.record.observed and self._unread:
            self.search(self.attempt.folder.params[0].read_text("utf-8"))

    def close(self) -> None:
        self._patches.undo()

    def _meet_torch(self, torch: Any) -> None:
        self._is_compiling = torch.compiler.is_compiling  # A look at the stack would break a graph.

    def _note(self, name: str) -> None:
        with contextlib.suppress(KeyError, OSError):
            if value := self._unread.pop(name):
                value = HIDDEN if value in withheld else hide_known(value)
                value = HIDDEN if in_variable(name, value) else value
            self._notes.append({"variable": name, "value": value})


def tell_of_changed_variables(folder: RunFolder) -> None:
    """They are not put back, since to set or drop one is a way to change the program."""
    observed, changes = folder.read().observed, []
    for name, (*_, then) in read_data(folder).variables.items():
        now = os.getenv(name)
        is_set_by_command = observed is not None and name in observed.variables
        if then and not is_set_by_command and (now is None or (HIDDEN not in then and now != then)):
            fate = "not set" if now is None else "changed"
            changes.append(f"{name}={shlex.quote(then)} ({fate})")
    if changes:
        log.info("The run read variables that are different now: %s", printable(", ".join(changes)))


def _is_asked_for_by_user(frame: FrameType) -> bool:
    """Tell a look at one variable from a library's, and from a copy of all."""
    caller = frame
    while caller.f_back and caller.f_code.co_name in _ON_THE_WAY:
        if library_of(caller.f_code.co_filename) not in ("os", "_collections_abc"):
            break
        caller = caller.f_back
    if library_of(caller.f_code.co_filename):
        return False
    return caller is not frame or "BINARY" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
