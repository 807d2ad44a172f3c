"""What each Python under `toolkit run --` or `audit` does first: decide if it is the program.

It uses only the standard library, so that a process which is left alone stays as it is.
"""

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from toolkit._libraries import Patches, library_of

VARIABLE = "TOOLKIT_LAUNCH"
# Makes a Python the fork server of one rank of a replay.
RANK_VARIABLE = "TOOLKIT_SERVE_RANK"
SITE = os.path.join(os.path.dirname(__file__), "_site")
# These only start the program, or make runs themselves.
LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    *("fabric", "toolkit"),
)


def environment_with_hook(
    environment: Mapping[str, str], orders: Mapping[str, Any]
) -> dict[str, str]:
    """Add the variables that make each Python call `wait_for_program`.

    `orders` are JSON values. Of them it reads `process`, the command's own, or 0 for any; `owner`,
    the process and local rank that has the run; `is_driver`, that the owner has trained nothing
    so far; and `script`, the only one that may have the run.
    With `audit`, the file of a trial's orders, each Python below `process` joins that trial.
    """
    paths = os.pathsep.join(filter(None, [SITE, environment.get("PYTHONPATH")]))
    defaults = {"process": None, "owner": None, "is_driver": False, "script": None}
    return {**environment, VARIABLE: json.dumps({**defaults, **orders}), "PYTHONPATH": paths}


def read_orders() -> dict[str, Any] | None:
    orders: dict[str, Any] | None = json.loads(os.getenv(VARIABLE, "null"))
    return orders


def take_ownership(**changes: object) -> None:
    """From now on this process's children are left alone, unless it `is_driver`."""
    if orders := read_orders():
        orders |= {"owner": [os.getpid(), os.getenv("LOCAL_RANK", "0")], **changes}
        os.environ[VARIABLE] = json.dumps(orders)


def wait_for_program() -> None:
    if os.environ.pop(RANK_VARIABLE, None):
        importlib.import_module("toolkit.replay._trial._server").serve_rank()
    if (orders := read_orders()) and "audit" in orders:
        _join_audit(orders)
    if orders is None or "audit" in orders or _is_launcher():
        return
    owner, local_rank = orders["owner"], os.getenv("LOCAL_RANK", "0")
    is_child = owner is not None and owner[0] != os.getpid()
    # Lightning starts the other ranks from inside the first.
    is_rank = is_child and owner[0] == os.getppid() and owner[1] != local_rank
    is_sure, is_script = orders["process"] in (0, os.getpid()), sys.argv[0] not in ("-c", "-", "")
    if not is_child or is_rank:
        if is_sure or is_script:
            _Waiting(orders, is_sure=is_sure or is_rank)
    # Of ranks that a driver starts by hand, all but the first would be taken for Lightning's.
    elif orders["is_driver"] and is_script and (owner[0] != os.getppid() or _is_alone()):
        _Waiting(orders, is_sure=False, is_child=True)
    else:
        Patches().on_import(["torch"], _warn_if_it_trains)


def _is_alone() -> bool:
    return os.getenv("WORLD_SIZE", "1") == "1"


def _join_audit(orders: dict[str, Any]) -> None:
    """A Python that Slurm or another daemon has started has the variables, but is not confined."""
    process = os.getpid()
    while process not in (0, orders["process"]) and sys.platform == "linux":
        with open(f"/proc/{process}/stat", "rb") as status:
            process = int(status.read().rpartition(b")")[2].split()[1])
    if not process:
        os.write(2, b"error: toolkit audit has not started this process, so it is not confined.\n")
        os._exit(2)
    importlib.import_module("toolkit.replay._audit._hooks").begin(orders["audit"])


def _is_launcher() -> bool:
    # Python has yet to replace a module's name by its file.
    name = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else os.path.basename(sys.argv[0])
    return any(f"{name}.".startswith(f"{launcher}.") for launcher in LAUNCHERS) and (
        not name.endswith(".py")
    )


class _Waiting:
    """Begins the run before the program's first line, if `is_sure` that this is the program.

    Another, as in a shell script, must first import NumPy or PyTorch, or fail. For one that
    `is_child` of a program with a run, only PyTorch counts.
    """

    def __init__(self, orders: dict[str, Any], *, is_sure: bool, is_child: bool = False) -> None:
        self._orders, self._is_sure, self._patches = orders, is_sure, Patches()
        self._process, self._is_child = os.getpid(), is_child
        if not is_child:
            self._patches.replace(
                sys, "excepthook", functools.partial(self._failed, sys.excepthook)
            )
        # Only from then on are `__main__` and `sys.path` the program's.
        sys.setprofile(self._called)

    def _called(self, frame: FrameType, event: str, argument: object) -> None:
        if event != "call" or frame.f_globals.get("__name__") != "__main__":
            return
        sys.setprofile(None)
        code = frame.f_code
        if self._orders["script"] not in (None, os.path.realpath(code.co_filename)):
            self._patches.undo()
        elif self._is_child and library_of(code.co_filename):  # A worker, as joblib's or Ray's.
            self._patches.on_import(["torch"], _warn_if_it_trains)
        # NumPy reads these when it is imported, and a run imports it.
        elif self._is_sure and not any(str(c).endswith("_NUM_THREADS") for c in code.co_consts):
            self._begin()
        else:
            is_users = self._is_sure or not (self._is_child or library_of(code.co_filename))
            self._patches.on_import(["numpy", "torch"] if is_users else ["torch"], self._imported)

    def _imported(self, module: Any) -> None:
        importing = (sys.modules.get(n) for n in ("torch", "toolkit.datasets", "toolkit.runs"))
        others = (other for other in importing if other not in (None, module))
        if not any(getattr(getattr(one, "__spec__", None), "_initializing", 0) for one in others):
            self._begin()

    def _failed(self, original: Callable[..., object], *details: Any) -> None:
        sys.setprofile(None)  # It is still set after a syntax error.
        if self._begin():
            sys.excepthook(*details)
        else:
            original(*details)

    def _begin(self) -> bool:
        self._patches.undo()
        process, self._process = self._process, 0
        if process != os.getpid():  # It has begun, or this is a fork.
            return False
        importlib.import_module("toolkit.runs._launch._observing").begin(self._orders)
        return True


def _warn_if_it_trains(torch: Any) -> None:
    def hear(*_: object) -> None:
        if not torch.compiler.is_compiling():
            warn_of_unrecorded_training(os.getpid())

    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(hear)


@functools.cache
def warn_of_unrecorded_training(process: int) -> None:
    if (read_orders() or {}).get("owner", [0])[0] != process:  # Or else it is a spawned rank.
        print(
            "warning: This process trains, but it is a child of the program that the run "
            "follows, so its steps and batches are not recorded. Put `toolkit run --` before "
            "a command that makes this training alone.",
            file=sys.stderr,
        )
