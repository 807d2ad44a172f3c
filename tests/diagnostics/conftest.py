import itertools

import pytest

from toolkit import diagnostics


@pytest.fixture
def failure(write):
    """Run a program in this process, and return the exception that ends it."""
    numbers = itertools.count()

    def failure(source, **names):
        path = write(f"program_{next(numbers)}.py", source)
        namespace = {"__name__": "program", **names}
        try:
            exec(compile(path.read_text(encoding="utf-8"), path, "exec"), namespace)
        except BaseException as error:
            return error.with_traceback(error.__traceback__.tb_next)
        pytest.fail("The program did not raise.")

    return failure


@pytest.fixture
def report(failure):
    """Return the text of a failing program's report."""

    def report(source, names=None, **options):
        return diagnostics.capture(failure(source, **(names or {})), **options).text()

    return report


@pytest.fixture
def shown(report):
    """Return how a value is shown."""

    def shown(value, name="value", **options):
        text = report(f"raise ValueError([{name}] and 'no')", {name: value}, **options)
        return text.partition(f"global {name} = ")[2].partition("\nValueError")[0]

    return shown


@pytest.fixture
def crash(write, python):
    """Run a program under `python -m toolkit.diagnostics`."""

    def crash(source, *args, **options):
        script = write("program.py", source)
        return python("-m", "toolkit.diagnostics", script, *args, timeout=100, **options)

    return crash
