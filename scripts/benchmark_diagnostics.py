"""Time crash reports beside better_exchook, stackprinter, loguru and rich, in one run.

    pip install better_exchook stackprinter loguru rich
    python scripts/benchmark_diagnostics.py [--repeats N]

Every figure is the best of the repeats, taken in turns so that the machine's load hits all alike.
"""

import argparse
import io
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import better_exchook
import loguru
import numpy as np
import rich.console
import rich.traceback
import stackprinter

from toolkit import diagnostics

FRAMES = 30
LAYER = """
def layer_{index}(features, weights, config):
    hidden = features * config["scale"] + {index}
    return layer_{next}(hidden, weights, config)
"""
LAST_LAYER = """
def layer_{index}(features, weights, config):
    return features @ weights
"""
WORKLOAD = """
def work():
    for step in range(50_000):
        try:
            int(str(step) if step % 10 else "")
        except ValueError:
            pass
"""

Timer = Callable[[], float]


def make_failure(folder: Path, sequences: int) -> Exception:
    """Fail below distinct functions, each with an array of its own, so that nothing folds."""
    last = FRAMES - 2
    layers = [LAYER.format(index=index, next=index + 1) for index in range(last)]
    path = folder / f"layers_{sequences}.py"
    path.write_text("".join(layers) + LAST_LAYER.format(index=last))
    first_layer = runpy.run_path(str(path))["layer_0"]
    rng = np.random.default_rng(0)
    features, weights = rng.random((sequences, 100, 80), np.float32), np.ones((64, 256))
    try:
        first_layer(features, weights, {"scale": 0.5, "name": "encoder"})
    except ValueError as error:
        return error
    raise RuntimeError("The shapes were meant not to match.")


def reporters(error: Exception) -> dict[str, Callable[[], object]]:
    """Each writes plain text with variables."""
    info = type(error), error, error.__traceback__
    loguru.logger.remove()
    loguru.logger.add(lambda message: None, diagnose=True, backtrace=False, colorize=False)

    def with_rich() -> None:
        console = rich.console.Console(file=io.StringIO(), width=120)
        console.print(rich.traceback.Traceback.from_exception(*info, show_locals=True))

    return {
        "toolkit": lambda: diagnostics.capture(error).text(),
        # By default it clears the frames, which would leave no variables for the next repeat.
        "better_exchook": lambda: better_exchook.format_tb(
            info[2], with_color=False, clear_frames=False
        ),
        "stackprinter": lambda: stackprinter.format(info),
        "loguru": lambda: loguru.logger.opt(exception=error).error("failed"),
        "rich": with_rich,
    }


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_in_fresh_python(setup: str, statement: str, cache: Path) -> float:
    program = (
        f"import sys, time; sys.dont_write_bytecode = False\n{setup}\n"
        f"start = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    )
    command = [sys.executable, "-X", f"pycache_prefix={cache}", "-c", program]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def best_of(timers: dict[str, Timer], repeats: int) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in timers}


def print_rows(measure: str, times: dict[str, float], target: str) -> None:
    ours = times.pop("toolkit")
    for rank, (peer, theirs) in enumerate(sorted(times.items(), key=lambda pair: pair[1])):
        print(
            f"| {measure} | {peer} | {ours * 1000:.1f} ms | {theirs * 1000:.1f} ms "
            f"| {ours / theirs:.2f} | {'' if rank else target} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=10)
    repeats = parser.parse_args().repeats
    install = "from toolkit import diagnostics; diagnostics.install()"
    print("| Measure | Beside | toolkit | Other | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Only the toolkit reads whole arrays, to count NaNs, so its time grows with them.
        for sequences, size in ((32, "1 MB"), (256, "8 MB")):
            functions = reporters(make_failure(folder, sequences))
            timers = {name: partial(seconds_of, function) for name, function in functions.items()}
            measure = f"{FRAMES} frames, a new {size} array each"
            print_rows(measure, best_of(timers, repeats), "at most 0.5")

        def fresh(setup: str, statement: str) -> Timer:
            return partial(seconds_in_fresh_python, setup, statement, folder / "cache")

        # A crash has only one report, with nothing yet parsed, compiled or cached.
        failing = (
            f"import runpy, pathlib; benchmark = runpy.run_path({__file__!r})\n"
            f"error = benchmark['make_failure'](pathlib.Path({name!r}), 32)\n"
            "reporters = benchmark['reporters'](error)"
        )
        firsts = {
            one: fresh(failing, f"reporters[{one!r}]()") for one in functions if one != "rich"
        }
        print_rows("The first such report, 1 MB", best_of(firsts, repeats), "at most 0.5")
        imports = {
            "toolkit": fresh("", install),
            "better_exchook": fresh("", "import better_exchook; better_exchook.install()"),
        }
        print_rows("Import and install", best_of(imports, repeats), "at most 1")
        runs = {
            "toolkit": fresh(install + WORKLOAD, "work()"),
            "nothing installed": fresh(WORKLOAD, "work()"),
        }
        print_rows("A program that does not crash", best_of(runs, repeats), "1, within noise")


if __name__ == "__main__":
    main()
