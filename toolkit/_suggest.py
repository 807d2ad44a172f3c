"""Suggestions for a misspelt name."""

from collections.abc import Iterable


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" (with its leading space), or "" if nothing is close."""
    import difflib

    spellings: dict[str, list[str]] = {}
    for candidate in known:
        spellings.setdefault(candidate.lower(), []).append(candidate)
    typed = str(name).lower()
    close = difflib.get_close_matches(typed, spellings, n=3)
    if not close and len(typed) > 2:
        close = [candidate for candidate in spellings if typed in candidate][:3]
    names = [repr(spelling) for match in close for spelling in spellings[match]]
    return f" Did you mean {' or '.join(names)}?" if names else ""
