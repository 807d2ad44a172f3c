"""Functions that clean text before it is encoded, and the names that configs use for them."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._suggest import did_you_mean

Cleaner: TypeAlias = Callable[[str], str]
Cleaning: TypeAlias = str | Cleaner | Sequence[str | Cleaner] | None

_ORDINARY_WORD = re.compile(r"(?<!\S)(?!\[\S*\]|<\S*>)\S+")


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _lowercase_keep_special(text: str) -> str:
    return _ORDINARY_WORD.sub(lambda word: word[0].lower(), text)


def _basic(text: str) -> str:
    return _collapse_whitespace(text.lower())


def _remove_chars(text: str, *, chars: str) -> str:
    return _collapse_whitespace(text.translate(dict.fromkeys(map(ord, chars), " ")))


def _replace(text: str, *, old: str, new: str) -> str:
    return text.replace(old, new)


_NAMED: dict[str, Cleaner] = {
    "lowercase": str.lower,
    "lowercase_keep_special": _lowercase_keep_special,
    "collapse_whitespace": _collapse_whitespace,
    "basic_cleaners": _basic,
}


def as_cleaner(cleaning: Cleaning, *, option: str) -> Cleaner | None:
    """Return one function for a function, a name or a list of them. Text is never evaluated."""
    return functools.partial(_apply, _steps(cleaning, option), option) if cleaning else None


def _apply(steps: Sequence[Cleaner], option: str, text: str) -> str:
    for step in steps:
        if not isinstance(text := step(text), str):
            raise ToolkitTypeError(f"Expected text from {option}, but {step!r} gave {text!r:.100}.")
    return text


def _steps(cleaning: Any, option: str) -> list[Cleaner]:
    if callable(cleaning):
        return [cleaning]
    if isinstance(cleaning, list | tuple):
        return [step for item in cleaning for step in _steps(item, option)]
    try:
        return _parse(ast.parse(str(cleaning).strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        raise ToolkitValueError(
            f"{option}={cleaning!r} is not supported.{did_you_mean(cleaning, _NAMED)} "
            f"Pass a function, or any of {', '.join(_NAMED)}, get_remove_chars('...') and "
            "get_replace('old', 'new')."
        ) from None


def _parse(node: ast.expr) -> list[Cleaner]:
    match node:
        case ast.Name(name) | ast.Constant(str(name)) if name in _NAMED:
            return [_NAMED[name]]
        case ast.Tuple(items) | ast.List(items):
            return [step for item in items for step in _parse(item)]
        case ast.Call(ast.Name("get_remove_chars"), [chars], []):
            return [functools.partial(_remove_chars, chars="".join(ast.literal_eval(chars)))]
        case ast.Call(
            ast.Name("get_replace"), [ast.Constant(str(old)), ast.Constant(str(new))], []
        ):
            return [functools.partial(_replace, old=old, new=new)]
    raise ValueError(ast.dump(node))
