"""Facts about what the program was doing, for the report of a crash."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

Describe = Callable[[], Mapping[str, object]]

_loops: list[Describe] = []


@contextlib.contextmanager
def context(**facts: object) -> Iterator[None]:
    """Show `facts` in the report of any exception that is raised inside."""
    try:
        yield
    except BaseException as error:
        vars(error).setdefault("_toolkit_facts", []).append(facts)
        raise


@contextlib.contextmanager
def loop_context(describe: Describe) -> Iterator[None]:
    """For a generator: show `describe()` in a report from it, or from the loop that consumes it.

    An exception in the consumer's loop never passes through the generator, which is only closed.
    `describe` is called when a report is made, and not before.
    """
    _loops[:] = [describe]
    yield
    _loops.clear()


def facts_of(error: BaseException) -> dict[str, object]:
    layers = [*reversed(vars(error).get("_toolkit_facts", [])), *(loop() for loop in _loops)]
    return {name: value for layer in layers for name, value in layer.items()}
