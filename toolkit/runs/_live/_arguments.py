"""Credentials on a program's command line that only its parser can name, as in `-p hunter2`.

The run begins before the parser has run, and the program may die first. So the declarations in its
source are read. A value that those do not explain stays out of the folder until the parser has.
"""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from toolkit._libraries import library_of
from toolkit._secrets import HIDDEN, MaskedArguments, is_secret_name, is_secret_setting, remember

_FLAG = r"--?[A-Za-z][\w.-]*"
# A flag's other names: `"-p", "--password"`, `dest="password"`, `== "-p": password = ...`.
_DECLARATION = (
    rf"""(?P<flags>(?:["']{_FLAG}["'],?\s*)+)"""
    r"""(?:[^()]*?\bdest=["'](?P<dest>\w+)|(?:\)?:\s+|["'])(?P<target>\w+)(?: =|["']))?"""
)
_POSITIONAL = r"""(?:add_|click\.)argument\(\s*["'](\w+)"""
_IMPORT = r"(?m)^[ \t]*(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|.*)"
# Numbers, paths, and assignments, whose keys tell what they are.
_PLAIN_VALUE = (
    r"[-+]?\d{0,5}(?:\.\d*)?(?:e[-+]?\d+)?|[\d,]*,\d+|\.+/.*|.*/.*\.\w{1,5}|[\w.+~]+=[^=].*"
)
_MOST_FILES = 500


def read_declarations(script: Path, command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments that are credentials, and those that may turn out to be.

    `command` has started the script. A shell script in it may take some for itself.
    """
    values = list(_values(sys.argv[1:]))
    names: dict[str, set[str]] = {}  # By flag; "" stands for the positional arguments.
    for source in _sources(script) if values else ():
        names.setdefault("", set()).update(re.findall(_POSITIONAL, source))
        for match in re.finditer(_DECLARATION, source):
            flags = re.findall(_FLAG, match["flags"])
            line = source[source.rfind("\n", 0, match.start()) + 1 : match.start()]
            others = [match["dest"], match["target"], *re.findall(r"^\s*(\w+)(?::| =) \w", line)]
            for flag in flags:
                names.setdefault(flag, set()).update(flags, filter(None, others))
    secret, unexplained = [], []
    for flag, value in values:
        is_long = flag.startswith("--")
        # argparse takes any beginning of a long flag.
        meant = [flag] if flag in names else [f for f in names if is_long and f.startswith(flag)]
        if flag and any(is_secret_setting(name, value) for f in meant for name in names[f]):
            secret.append(value)
        elif _is_plain(value):
            continue
        elif not (is_long or meant) or (not flag and any(map(is_secret_name, names[""]))):
            unexplained.append(value)
    of_shell = _values([*itertools.dropwhile(lambda word: not word.endswith(".sh"), command)])
    passed_on = {value for _, value in values}
    unexplained += [v for f, v in of_shell if len(f) == 2 and not (v in passed_on or _is_plain(v))]
    remember(secret)
    return secret, unexplained


def masked(words: Sequence[str], values: Collection[str]) -> list[str]:
    """Return a command without its credentials, and without `values`, however short they are."""
    shown = MaskedArguments(words).shown
    for value in filter(None, values):
        alone = rf"""((?:^|\s)(?:-[A-Za-z]|{_FLAG}=)?["']?){re.escape(value)}(?![^\s"';])"""
        shown = [re.sub(alone, rf"\1{HIDDEN}", word) for word in shown]
    return shown


def among(arguments: Sequence[str], values: Collection[str]) -> list[str]:
    """Return those of the values that the arguments give."""
    return [value for _, value in _values(arguments) if value in values]


def _is_plain(value: str) -> bool:
    return bool(re.fullmatch(_PLAIN_VALUE, value)) or os.path.exists(value)


def _values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value with the flag that it may belong to."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if joined := re.fullmatch(rf"(?s)({_FLAG})=(.+)", word) or re.fullmatch(
            r"(?s)(-[A-Za-z])(.{4,})", word
        ):
            yield joined[1], joined[2]
        elif not re.fullmatch(_FLAG, word):
            yield before if re.fullmatch(r"--[\w.-]+|-[A-Za-z]", before) else "", word


def _sources(script: Path) -> Iterator[str]:
    """Yield the text of the script and of the user's modules that it would import."""
    roots = [path for path in sys.path if not library_of(os.path.join(path, "module.py"))]
    files, tried = [str(script)], set[str]()
    for file in files:
        with contextlib.suppress(OSError):
            yield (source := Path(file).read_text("utf-8", "replace"))
            for dots, package, imported in re.findall(_IMPORT, source):
                places = [os.path.join(file, *[os.pardir] * len(dots))] if dots else roots
                modules = [f"{package}.{name}" for name in ["", *re.findall(r"[\w.]+", imported)]]
                stems = {
                    os.path.abspath(os.path.join(p, *m.split("."))) for p in places for m in modules
                }
                found = (stem + end for stem in stems - tried for end in (".py", "/__init__.py"))
                new = [one for one in found if os.path.isfile(one) and not library_of(one)]
                files += new[: _MOST_FILES - len(files)]
                tried |= stems
