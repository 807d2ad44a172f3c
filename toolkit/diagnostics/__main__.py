"""Run an unchanged program with crash reports installed."""

import builtins
import importlib.machinery
import linecache
import os
import runpy
import sys
import types

from toolkit.diagnostics import install

_USAGE = """\
usage: python -m toolkit.diagnostics SCRIPT [ARG...]
       python -m toolkit.diagnostics -m MODULE [ARG...]

Run a Python program as `python` would, with crash reports installed."""


def main(arguments: list[str]) -> None:
    """Start the program. Its exceptions pass through, so Python sets the exit status itself."""
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help"):
        print(_USAGE)
    elif first == "-m" and len(arguments) > 1:
        sys.argv[:] = ["-m", *arguments[2:]]
        _run_module(arguments[1], sets_argv=True)
    elif not first or first.startswith("-"):
        _refuse(_USAGE)
    else:
        sys.argv[:] = arguments
        _run_path(os.path.abspath(first))


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def _become_main() -> types.ModuleType:
    """`runpy.run_path` would take the module away again before `atexit` functions and threads."""
    module = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = module
    install()
    return module


def _run_module(name: str, *, sets_argv: bool) -> None:
    _become_main()
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]  # As `python -m` does.


def _run_path(path: str) -> None:
    is_package = os.path.isdir(path) or path.endswith((".zip", ".pyz"))
    if is_package:
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        _run_module("__main__", sets_argv=False)
        return
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        _refuse(f"toolkit.diagnostics: cannot open {path!r}: {error.strerror}")
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    module = _become_main()
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    code = compile(source, path, "exec", dont_inherit=True)
    linecache.getlines(path)  # A report then has these lines even if the file is edited.
    exec(code, vars(module))


if __name__ == "__main__":
    main(sys.argv[1:])
