"""Crash reports with the values of the failing statement.

## What a report shows

- The values of the names, attributes and subscripts in each statement, as they are when the
  report is made. No property, `__getattr__`, `__getitem__` or iterator of yours is run, so a
  chain stops where code would have to. A `raise` with no values is shown under its `if`.
- Arrays of NumPy, PyTorch and JAX by shape, dtype, device, range, and counts of NaN and inf. One
  that is unsafe to read says why: `storage freed` (as FSDP leaves its views), `memory unmapped`,
  or `values not read` (on an accelerator, after a device error and in a dump of threads).
- Other objects by their `repr`, or by their contents if they have none.
- The path of the PyTorch layer that was being called, and the shapes of its inputs.
- Frames of the standard library, `site-packages` and the toolkit fold, except the one that raised.
  So do recursion, long chains of causes and large groups. Neighbouring frames share a value.
- A file that was edited during the run shows its old lines or a remark, never the new lines.

## Options

`install`, `capture`, the printing functions, `watchdog` and `LogFormatter` take these. Those given
to `install` are the defaults for the others, in workers, in IPython and under pytest.

| Option | Default | Meaning |
|---|---|---|
| `fold` | `True` | `False` shows every frame, cause and repeated value. |
| `with_vars` | `True` | `False` leaves the values out. |
| `with_color` | `None` | By default, colour on a terminal unless `NO_COLOR` is set. |
| `limit` | `None` | A traceback's first frames, or last if negative; a live stack's innermost. |
| `chain` | `True` | `False` leaves out causes and contexts. |
| `clear_frames` | `False` | Free the frames' variables afterwards, as for a retry after OOM. |
| `post_mortem` | `False` | For `install`: open pdb after the report, on a terminal. |
| `secret_names`, `secret_values` | none | More secrets, as regular expressions. |

`show_builtins`, `show_unknown_names`, `show_bound_methods`, `show_modules`, `show_functions` and
`show_classes` each bring back a kind of name that is left out.

## Every way to die

| What happens | With `install()` |
|---|---|
| An exception in any thread, `__del__` or `atexit`; `MemoryError`; Ctrl-C | A report on stderr |
| An asyncio task that nobody awaits, or a callback, fails | A report in that library's logger |
| A `multiprocessing.Process` or a rank of `spawn` fails | A report from that process |
| A worker of a pool or a `DataLoader` fails | The parent's report goes on with its frames |
| A segfault, an abort, or SIGTERM outside a worker | Every thread's stack, then the same death |
| SIGUSR1, outside a run | Every thread's stack, and the program goes on |

Stacks on a signal come from `faulthandler`, so they have no values. A handler that your program
sets is left alone. If a report cannot be made, Python's own traceback is printed. IPython keeps
its form for syntax errors and `%run`, and pytest for import and syntax errors.

## Secrets

These are replaced at capture, so no form of a report has them:

- a variable, attribute, key or flag with a name such as `password`, `api_key` or `hf_token`;
- a `token` or `key` whose value looks random (`tokens`, `pad_token` and `tokenizer` stay);
- in a URL, a password, a token as the login, and a query's `token`, `sig` or other random value;
- `Bearer` headers, private keys, and tokens in well-known formats;
- those values, those of such environment variables, and a run's secret settings, wherever else
  they appear. For this one needs 6 characters, or 4 of letters and digits mixed.

The same rules hold for configs, trackers, and a run's folder: its `output.log`, `git.diff` and
copies of files (in one such as `.env`, every random word is hidden), and Hydra's `.hydra/` and log
if they are inside it, where a hidden setting becomes `???`.

## Limits

- A `__repr__` runs on a helper thread, and what it prints is dropped. It gets 0.7 s, and all of
  them 2.5 s. If one holds the GIL inside C, an uncaught exception is reported without reprs after
  4.5 s; the main thread's then ends the process with status 1, skipping `atexit`.
- An array is read for 0.4 s at most. Above your three innermost frames a report reads 32 MiB in
  all, and then only the start of each large array, and says so.
- A container is searched for NaN in its first 2,000 items, for 0.3 s at most.
- A statement shows at most 40 lines and 60 values, a value about 400 characters, and a message
  8,000. After 6,000 characters of long values, a value gets about 60, unless `fold=False`.
- Since Python 3.12, a comprehension's loop variable is gone by the time of the report.
"""

from toolkit.diagnostics._capture import capture
from toolkit.diagnostics._context import context
from toolkit.diagnostics._hooks import install, uninstall
from toolkit.diagnostics._printing import (
    dump_threads,
    format_exception,
    format_tb,
    print_exception,
    print_tb,
)
from toolkit.diagnostics._report import Report
from toolkit.diagnostics._summary import register_summary

# The package imports all that a text report needs, because a dying process may be unable to
# import. To stay cheap it avoids `typing`, `dataclasses`, `inspect` and `logging`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from toolkit.diagnostics._logging import LogFormatter
    from toolkit.diagnostics._watchdog import watchdog

__all__ = [
    "LogFormatter",
    "Report",
    "capture",
    "context",
    "dump_threads",
    "format_exception",
    "format_tb",
    "install",
    "print_exception",
    "print_tb",
    "register_summary",
    "uninstall",
    "watchdog",
]


def __getattr__(name: str) -> object:
    if module := {"LogFormatter": "_logging", "watchdog": "_watchdog"}.get(name):
        return getattr(__import__(f"{__name__}.{module}", fromlist=[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
