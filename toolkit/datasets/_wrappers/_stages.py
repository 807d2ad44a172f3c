"""Ready-made functions for `PostprocessingDataset`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import accepted_keywords, parameters_of, whole_number
from toolkit.datasets._base._spec import Seq

Item = TypeVar("Item", bound=Mapping[str, Any])

KEYWORDS = ("rng", "epoch", "seq_idx")


# Both are dataclasses so that a config that holds one can be saved.
@dataclass(init=False, unsafe_hash=True)
class Sequential:
    """Applies several `map_seq` functions, or several `map_seq_stream` functions, in order."""

    __module__ = "toolkit.datasets"

    functions: tuple[Callable[..., Any], ...]

    def __init__(self, *functions: Callable[..., Any]) -> None:
        for function in functions:
            if not callable(function):
                raise ToolkitTypeError(f"Sequential takes functions; found {function!r}.")
        self.functions = functions

    @functools.cached_property
    def _keywords(self) -> list[list[str]]:
        return [accepted_keywords(function, KEYWORDS) for function in self.functions]

    @property
    def preserves_num_seqs(self) -> bool:
        """Whether every function says that it yields as many sequences as it takes."""
        return all(getattr(function, "preserves_num_seqs", False) for function in self.functions)

    def __call__(self, value: Any, **keywords: Any) -> Any:
        tag = getattr(value, "tag", None)
        for function, names in zip(self.functions, self._keywords, strict=True):
            value = function(value, **{name: keywords[name] for name in names if name in keywords})
            if tag is not None and isinstance(value, Mapping) and not isinstance(value, Seq):
                value = Seq(tag, value)
        return value


@dataclass(unsafe_hash=True)
class LaplaceOrdering:
    """A `map_seq_stream` that sorts consecutive bins by length, up and down in turn.

    Args:
        num_seqs_per_bin: How many sequences are held in memory and sorted together.
        length_key: The key whose length counts.
    """

    __module__ = "toolkit.datasets"
    preserves_num_seqs = True

    num_seqs_per_bin: int
    length_key: str = "data"

    def __post_init__(self) -> None:
        option = "LaplaceOrdering: num_seqs_per_bin"
        self.num_seqs_per_bin = whole_number(self.num_seqs_per_bin, option, minimum=1)

    def __call__(self, seqs: Iterable[Item], **_: Any) -> Iterator[Item]:
        seqs = iter(seqs)
        for descending in itertools.cycle((False, True)):
            held = list(itertools.islice(seqs, self.num_seqs_per_bin))
            if not held:
                return
            yield from sorted(held, key=self._length, reverse=descending)

    def _length(self, seq: Mapping[str, Any]) -> int:
        if self.length_key not in seq or getattr(seq[self.length_key], "ndim", 1) == 0:
            raise DataError(
                f"LaplaceOrdering needs this key, with a time axis; found the keys {list(seq)}. "
                "Set length_key.",
                tag=getattr(seq, "tag", None),
                key=self.length_key,
            )
        return len(seq[self.length_key])


def may_vary(function: Callable[..., Any]) -> bool:
    """Whether a `map_seq` takes anything that changes with the epoch. `**_` ignores it all."""
    if isinstance(function, Sequential):
        return any(map(may_vary, function.functions))
    return any(
        each.name != "_" if each.kind is each.VAR_KEYWORD else each.name in KEYWORDS
        for each in parameters_of(function)
    )
