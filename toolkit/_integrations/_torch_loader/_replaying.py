"""An epoch in a replay: read in this process, with the sequences that the run asks for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from toolkit._integrations._torch_loader._source import Fetched, Member, Reading, Source
from toolkit.datasets import Seq
from toolkit.datasets._api import BatchAddress, SequenceAddress

Revise = Callable[[BatchAddress], list[SequenceAddress] | None]

_MOST_CHARACTERS = 200


class Replayed(Reading):
    """`picked` remembers stand-ins, since a stream would have to be read again to find one."""

    def __init__(
        self,
        source: Source,
        address: BatchAddress,
        revise: Revise,
        picked: dict[SequenceAddress, Member],
    ) -> None:
        self.count = source.count(address)
        self._source, self._address, self._revise, self._picked = source, address, revise, picked
        self._members: list[Member] | None = None

    def tags(self, number: int) -> list[str]:
        address, self._members = self._address._replace(batch=number), None
        if not self._source.has(address):
            return []
        if (sequences := self._revise(address)) is None:
            self._members = self._source.kept(address)
        else:
            self._members = [self._pick(sequence, address) for sequence in sequences]
        return [member.tag for member in self._members or ()]

    def fetch(self, number: int) -> Fetched | None:
        if (members := self._members) is None:
            return None
        address = self._address._replace(batch=number)
        batch = self._source.collate(members, address) if members else None
        return Fetched([member.tag for member in members], batch)

    def has(self, number: int) -> bool:
        return self._source.has(self._address._replace(batch=number))

    def _pick(self, sequence: SequenceAddress, address: BatchAddress) -> Member:
        if sequence in self._picked:
            return self._picked[sequence]
        member = (self._source.planned(sequence.batch) or [])[sequence.number]
        if sequence.batch != address:
            self._picked[sequence] = member
        return member


def as_sequence(member: Member, item: Any, dataset: Any) -> Seq:
    """Turn any dataset's item into arrays, to show it to a person."""
    arrays, index, whole = dict(_arrays("", item)), member.key, dataset
    while isinstance(whole, torch.utils.data.Subset):  # As from `random_split`.
        index, whole = int(whole.indices[index]), whole.dataset
    if whole is not dataset:
        arrays["origin"] = np.asarray(f"item {index} of the whole {type(whole).__name__}")
    return Seq(member.tag, arrays)


def _arrays(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    is_numbers = isinstance(value, list) and all(isinstance(each, int | float) for each in value)
    if isinstance(value, Mapping) or (isinstance(value, tuple | list) and not is_numbers):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(f"{key}.{name}" if key else str(name), part)
        return
    array = np.asarray(value)
    yield (
        key or "item",
        np.asarray(repr(value)[:_MOST_CHARACTERS]) if array.dtype == object else array,
    )
