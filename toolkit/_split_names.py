"""The words by which files, folders, variables and metrics say which split they are of."""

import re
from collections.abc import Iterable

# Between two words, also in "imagesTrain".
_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_END = r"(?=(?i:set|data|dataset|loader|dataloader|ds|dl|s)?(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])))"
_TRAINING = "train(?:ing)?"
_HELD_OUT = "val(?:id(?:ation)?)?|dev(?:test)?|test(?:ing)?|held(?:out)?|holdout"
_EVALUATION = "eval(?:uation)?"


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(f"{_START}(?i:{pattern}){_END}")


HELD_OUT = _word(f"{_HELD_OUT}|{_EVALUATION}")
ANY_SPLIT = _word(f"{_TRAINING}|{_HELD_OUT}|{_EVALUATION}")
# A program may also evaluate on its training data.
_ROLES = {
    "training": _word(f"[a-z]*{_TRAINING}|tr|fit"),
    "held out": _word(_HELD_OUT),
    "evaluation": _word(_EVALUATION),
}


def role_by_name(names: Iterable[str]) -> str | None:
    """Go by the first name that says anything. `train_eval` and `devtrain` are training data."""
    return next((role for name in names for role in _ROLES if _ROLES[role].search(name)), None)
