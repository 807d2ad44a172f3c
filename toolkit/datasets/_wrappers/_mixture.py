"""Several datasets as one: `ConcatDataset` and `CombinedDataset`.

Their children all get one set of keys and one numbering of classes, and no two have the same tag.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, blaming
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._run_seed import cached_for_run
from toolkit.datasets._base._spec import Array, Indices, Spec, ignoring
from toolkit.datasets._core._checks import merge_classes, spec_difference
from toolkit.datasets._core._namesakes import TagScope, scopes_of
from toolkit.datasets._core._rows import Fingerprint, Padded, Rows, Stream, count_of
from toolkit.datasets._core._views import Chained, Selected
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._order import SHUFFLES, Inherited, Order
from toolkit.datasets._wrappers import _turns as turns
from toolkit.datasets._wrappers._wrapper import (
    NO_LABEL,
    TYPES_ARE_GIVEN,
    KeyMap,
    Wrapper,
    as_pair,
    classes_of,
    descendants,
    stated_order,
)

_SHUFFLED_INSIDE = "shuffled inside"


class Mixture(Wrapper):
    """A subclass sets `_children` and defines `_map_keys`."""

    def _map_keys(self) -> list[tuple[str, str, str]]:
        """Return a child, its own key and the mixture's key, for all that is taken."""
        raise NotImplementedError

    def _same_keys(self, advice: str) -> list[tuple[str, str, str]]:
        """Do `_map_keys` for children whose keys must agree."""
        name, first = next((label, child.spec) for label, child in self._children.items())
        for label, child in self._children.items():
            if odd := sorted(child.spec.keys() ^ first.keys()):
                raise DataError(
                    f"expected the keys {list(first)} of {name!r} in {label!r} too, found "
                    f"{list(child.spec)}. {advice}",
                    dataset=self.name,
                    key=odd[0],
                )
        return [(label, key, key) for label in self._children for key in first]

    def _part_name(self, label: str) -> str:
        return label

    def _tag_prefixes(self) -> list[str]:
        return list(map(self._part_name, self._children)) if self._scopes else []

    def _own_types(self) -> Mapping[str, Spec]:
        return next(iter(self._key_maps.values())).spec

    def _origins_of(self, key: str) -> list[tuple[Dataset, str]]:
        maps = self._key_maps.items()
        return [(self._children[label], own.names[key]) for label, own in maps if key in own.names]

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        parts = [self._fitted(each, self._stored_in(each, epoch, order)) for each in self._children]
        return Chained([part for part in parts if isinstance(part, Rows)], self._own_types())

    def _child_epochs(self, epoch: int, handed: Inherited) -> dict[str, Rows | Stream]:
        epochs = {}
        for label, child in self._children.items():
            scope = self._scopes.get(label)
            own = scope.call(child._epoch, epoch, handed) if scope else child._epoch(epoch, handed)
            epochs[label] = self._fitted(label, own)
        return epochs

    def _fitted(self, label: str, epoch: Rows | Stream) -> Rows | Stream:
        epoch = self._key_maps[label].epoch(epoch)
        return self._scopes[label].epoch(epoch) if self._scopes else epoch

    @cached_for_run
    def _scopes(self) -> dict[str, TagScope]:
        # With `unique_seq_tags`, equal tags are said to be one sequence.
        if len(self._children) < 2 or self.unique_seq_tags or self._order_options.is_of_old_run:
            return {}
        children = self._children.items()
        rows = {self._part_name(label): child._stored_rows_if_any() for label, child in children}
        return dict(zip(self._children, scopes_of(rows), strict=True))

    @cached_for_run
    def _key_maps(self) -> dict[str, KeyMap]:
        spec, tables = {}, {}
        with blaming(dataset=self.name):
            names: dict[str, dict[str, str]] = {}
            for label, own, key in self._map_keys():
                names.setdefault(key, {})[label] = own
            for key in names:
                spec[key], tables[key] = self._agree_on(key, names[key])
        return {
            label: KeyMap(
                spec,
                {key: names[key][label] for key in spec if label in names[key]},
                {key: tables[key].get(label) for key in spec},
                fills_zeros=self._order_options.is_of_old_run,
            )
            for label in self._children
        }

    def _agree_on(self, key: str, names: dict[str, str]) -> tuple[Spec, dict[str, Array | None]]:
        """Return one key's type with the most that is known of it, and how each child renumbers."""
        specs = {label: self._child_spec(label, own, "data_map") for label, own in names.items()}
        is_old = self._order_options.is_of_old_run
        best = max(
            specs, key=lambda each: (bool(specs[each].num_classes), bool(specs[each].labels))
        )
        for label, own in specs.items():
            if difference := spec_difference(specs[best], own):
                problem = f"expected the same type from {best!r} and {label!r}, found {difference}."
                raise DataError(problem, key=key)
        spec, tables = specs[best], dict.fromkeys(specs)
        if not is_old:
            spec, found = merge_classes(list(specs.values()), sources=list(specs), key=key)
            tables = dict(zip(specs, found, strict=True))
        ignored = [each for own in specs.values() for each in own.ignore_labels]
        if len(specs) < len(self._children) and not spec.has_time and not is_old:
            ignored.append(NO_LABEL)
            if spec.dtype.kind in "ub":  # Each of its values could be a real one.
                wider = np.dtype(f"i{min(2 * spec.dtype.itemsize, 8)}")
                spec = dataclasses.replace(spec, dtype=wider)
        return ignoring(ignored, {key: spec})[key], tables


class ConcatDataset(Mixture):
    """Each dataset's epoch in turn. Order options given here act on all of them together.

    Tags and classes are kept apart and matched as in a `CombinedDataset`. A dataset's name is its
    number here, as in `0::seq-7`.

    Args:
        datasets: A list of datasets with the same keys and types.
    """

    datasets: Sequence[Dataset]

    def __init__(self, datasets: Sequence[DatasetLike], **options: Unpack[DatasetOptions]) -> None:
        super().__init__(**options)
        if isinstance(datasets, Mapping | str | Dataset) or not datasets:
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: datasets must be a list of one or more datasets; "
                f"found {datasets!r}."
            )
        self._children = {
            f"datasets[{number}]": self._build_child(f"datasets[{number}]", child)
            for number, child in enumerate(datasets)
        }
        self.datasets = list(self._children.values())
        self._own_types()  # Refuses datasets that do not fit together.

    def _map_keys(self) -> list[tuple[str, str, str]]:
        return self._same_keys("CombinedDataset can mix datasets with different keys.")

    def _part_name(self, label: str) -> str:
        return label.removeprefix("datasets[").removesuffix("]")

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        return self._ordered(epoch, order, self._one_after_another)

    def _one_after_another(self, epoch: int, handed: Inherited) -> Rows | Stream:
        parts = self._child_epochs(epoch, handed).values()
        if len(rows := [part for part in parts if isinstance(part, Rows)]) == len(parts):
            return Chained(rows, self._own_types())
        return turns.mixed_stream(parts, self._own_types(), turns.in_turn)


class CombinedDataset(Mixture):
    """Mixes the sequences of several datasets: all of them, by weight, or balanced by class.

    `seq_ordering` orders the pool of their epochs, which lie end to end in the order of their
    names. It may also only choose whose turn it is: "random_dataset" at random, and "interleave"
    the dataset that is least far along. With a stream among the datasets, the mixture is a stream
    too, and takes only these two, "default", and `weights`.

    A mixture that is shuffled also shuffles each dataset that has no `seq_ordering` of its own.
    RETURNN's dicts keep RETURNN's order: those with a `data_map`, no key that gives each sequence a
    class, and an ordering other than "random".

    A tag that several datasets have gets the dataset's name in front, as in `en::seq-0`. Classes
    with names (`Spec.labels`) are matched by name, and numbered as they first appear.

    Args:
        datasets: Name -> dataset, a list of datasets, or a single one.
        data_map: Needed where the keys differ: name -> {its key: new key}, or (name, its key) ->
            new key. A key that a dataset lacks is empty or, without a time axis, -100 (in a signed
            dtype), NaN or None.
        sampling_sizes: How many sequences each epoch takes from each dataset: one number, or
            one per name. The next epoch goes on from there. Not with `partition_epoch`.
        weights: Each dataset's share of an epoch, in any unit: name -> number, or a list. An epoch
            is as long as all datasets together. A small dataset repeats, and a large one goes on
            in the next epoch. Of streams, those that end start again until all have ended. The
            default order is "random". Augment outside, so that each repeat gets its own draws.
        balance: A key of classes. Each class gets an equal share, in the same way. Sequences
            without a class count as one more. The key is read once, when the dataset is built.
        interleave_gumbel_scale: Makes "interleave" random: a scale of noise, or "remaining" for
            one that fades over the epoch.
        data_dims: RETURNN's; has no effect.
        data_dtypes: RETURNN's; has no effect.
    """

    _own_orderings = ("random_dataset", "interleave")

    datasets: Mapping[str, Dataset]
    data_map: Mapping[tuple[str, str], str]
    sampling_sizes: Mapping[str, int] | None
    weights: Mapping[str, float] | None = None
    balance: str | None = None
    interleave_gumbel_scale: float | str | None
    _is_given_a_map = True
    _keeps_orders = False  # Set by a loader's state from before mixtures shuffled their datasets.

    def __init__(
        self,
        datasets: Mapping[str, DatasetLike] | Sequence[DatasetLike] | DatasetLike,
        data_map: Mapping[tuple[str, str], str] | Mapping[str, Mapping[str, str]] | None = None,
        sampling_sizes: int | Mapping[str, int] | None = None,
        *,
        weights: Mapping[str, float] | Sequence[float] | None = None,
        balance: str | None = None,
        interleave_gumbel_scale: float | str | None = None,
        data_dims: Mapping[str, Any] | None = None,
        data_dtypes: Mapping[str, str] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self._warn_if_set(TYPES_ARE_GIVEN, data_dims=data_dims, data_dtypes=data_dtypes)
        self.balance, self.interleave_gumbel_scale = balance, interleave_gumbel_scale
        if (weights is not None or balance) and self.seq_ordering == "default":
            self.seq_ordering = "random"  # Or a batch would hold one dataset or class alone.
        self._check_order(bool(sampling_sizes), weights is not None)
        named = _by_name(datasets, self.name)
        if data_map is None:
            self.datasets = self._children = self._build_named(named, named)
            same = self._same_keys("Say with data_map what becomes of each key.")
            self.data_map = {(label, own): key for label, own, key in same}
        else:
            self.data_map = _flat_map(data_map, self.name)
            used = [label for label, _ in self.data_map]
            self.datasets = self._children = self._build_named(named, used)
        self._is_given_a_map = data_map is not None
        self._unused = [label for label in named if label not in self.datasets]
        self._own_types()  # Refuses datasets that do not fit together.
        self.sampling_sizes = self._sizes(sampling_sizes) if sampling_sizes else None
        self.weights = None if weights is None else self._shares(weights, list(named))
        self._stored_classes = self._read_classes(balance) if balance else None

    def _map_keys(self) -> list[tuple[str, str, str]]:
        taken = set()
        for (label, _), key in self.data_map.items():
            if (label, key) in taken:
                raise ToolkitValueError(
                    f"Dataset {self.name!r}: data_map turns two keys of {label!r} into {key!r}."
                )
            taken.add((label, key))
        return [(label, own, key) for (label, own), key in self.data_map.items()]

    def _sizes(self, given: int | Mapping[str, int]) -> dict[str, int]:
        sizes = given if isinstance(given, Mapping) else dict.fromkeys(self.datasets, given)
        if sizes.keys() != self.datasets.keys():
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected sampling_sizes for {list(self.datasets)}, "
                f"found them for {list(sizes)}."
            )
        return {
            label: whole_number(sizes[label], f"the sampling size of {label!r}", dataset=self.name)
            for label in self.datasets
        }

    def _shares(self, given: Any, names: list[str]) -> dict[str, float]:
        is_list = not isinstance(given, Mapping) and np.shape(given) == (len(names),)
        weights = dict(zip(names, given, strict=True)) if is_list else given
        if not (
            isinstance(weights, Mapping)
            and weights.keys() == set(names)
            and all(isinstance(one, Real) and 0 <= float(one) < np.inf for one in weights.values())
            and any(weights.values())
        ):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected `weights` to give each of {names} a number from "
                f"0, and not all of them 0; found {given!r}."
            )
        return {label: float(weights[label]) for label in self.datasets}

    def _check_order(self, has_sizes: bool, has_weights: bool) -> None:
        given = {"sampling_sizes": has_sizes, "weights": has_weights, "balance": self.balance}
        shares = [name for name in given if given[name]]
        if self.balance and self.seq_ordering in self._own_orderings:
            shares.append(f"seq_ordering={self.seq_ordering!r}")
        if len(shares) > 1:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: {shares[0]} and {shares[1]} cannot both hold. Choose one, "
                "or balance each dataset in a CombinedDataset of its own and mix those."
            )
        if has_weights or self.balance:
            self._refuse(["unique_seq_tags", "seq_list_filter_file"], shares[0])
        scale, interleaved = self.interleave_gumbel_scale, self.seq_ordering == "interleave"
        if scale not in (None, "remaining") and not (isinstance(scale, Real) and float(scale) >= 0):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: interleave_gumbel_scale must be a number from 0 or "
                f"'remaining'; found {scale!r}."
            )
        if scale and not interleaved and not callable(self.seq_ordering):
            self._warn_no_effect("interleave_gumbel_scale", "seq_ordering is not 'interleave'")
        if interleaved:
            self._refuse(["partition_epoch", "repeat_epoch"], "seq_ordering='interleave'")
        elif has_sizes:
            self._refuse(["partition_epoch"], "sampling_sizes")

    def _refuse(self, options: Sequence[str], cause: str) -> None:
        for option in self._order_options.given():
            if option in options:
                raise DataError(
                    f"{option} cannot be used with {cause}. Set it on each of the datasets.",
                    dataset=self.name,
                )

    def _options_idle_in_old_runs(self) -> list[str]:
        if self.seq_ordering != "interleave":
            return []
        effective = ["seq_ordering", *["fixed_random_seed"] * self._draws]
        given = [option for option in self._order_options.given() if option not in effective]
        return [*given, *["sampling_sizes"] * bool(self.sampling_sizes)]

    @property
    def _draws(self) -> bool:
        return bool(self.interleave_gumbel_scale)

    def _data_fingerprint(self) -> Fingerprint:
        ordering = "random" if callable(self.seq_ordering) else self.seq_ordering
        shuffled = self._shuffled_inside(ordering)
        if_set = {"weights": self.weights, "balance": self.balance, _SHUFFLED_INSIDE: shuffled}
        return {
            "data_map": str(self.data_map),
            "sampling_sizes": str(self.sampling_sizes),
            "interleave_gumbel_scale": str(self.interleave_gumbel_scale),
            **{name: str(value) for name, value in if_set.items() if value},
            **super()._data_fingerprint(),
        }

    def _go_on_as(self, saved: Mapping[str, Any]) -> bool:
        has_changed = super()._go_on_as(saved)
        own = self._fingerprint()
        if own.pop(_SHUFFLED_INSIDE, None) and own == saved:
            self._keeps_orders = has_changed = True
        return has_changed

    def _shuffled_inside(self, ordering: str) -> list[str]:
        """Name the datasets to shuffle first, since their first sequences may all be cats."""
        takes_in_order = self.sampling_sizes or self.weights or ordering == "random_dataset"
        keeps_orders = self._keeps_orders or self._order_options.is_of_old_run
        if keeps_orders or not takes_in_order or not ordering.startswith(SHUFFLES):
            return []
        if self.weights and ordering != "random_dataset":
            return list(self.datasets)
        has_classes = any(spec.num_classes and not spec.shape for spec in self.spec.values())
        is_returnns = self._is_given_a_map and not has_classes and not self.weights
        if is_returnns and ordering.partition(":")[0] != "random":
            return []
        children = self.datasets.items()
        return [label for label, child in children if "seq_ordering" not in stated_order(child)]

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        if self._unused and not order.is_of_old_run:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: data_map takes nothing from {self._unused[0]!r}, so the "
                "mixture would lack it. Add its keys to data_map, or remove it from datasets."
            )
        ordering = order.ordering_text(epoch)
        interleaves = ordering == "interleave"
        sized = bool(self.sampling_sizes) and not (interleaves and order.is_of_old_run)
        handed = order.handed_down(shard=True, fixed_seed=interleaves and not self._draws)
        cuts_pool = sized or self.weights or not interleaves
        full_epoch = (epoch - 1) // order.partition_epoch + 1
        # RETURNN cuts each part from another order of the datasets, so that they miss sequences.
        own = full_epoch if self.weights or self.balance or not self._is_given_a_map else epoch
        parts = self._child_epochs(own, handed._replace(shard=None) if cuts_pool else handed)
        rows = [part for part in parts.values() if isinstance(part, Rows)]
        rest = dataclasses.replace(order, seq_ordering="default", own_shard=None)
        if len(rows) < len(parts):  # No pool to cut, so each dataset makes its own shard.
            mixed = self._mix_streams(self._child_epochs(epoch, handed), ordering, epoch, order)
            return mixed if order.is_of_old_run else rest.thin(mixed)
        if sized or not self.sampling_sizes:
            rows = list(self._sampled(rows, ordering, full_epoch, order))
        pool = (Chained if ordering == "default" else _Mixed)(rows, self._own_types())
        if self.balance:
            return order.select(self._balanced(pool, self.balance, full_epoch, order), epoch)
        if ordering not in self._own_orderings:
            return order.select(pool, epoch)
        indices = turns.indices_of_turns(self._turns(list(map(len, rows)), ordering, epoch, order))
        if cuts_pool:
            return order.cut(pool, indices, epoch, {})
        if not order.is_of_old_run:
            indices = rest.cut(pool, indices, epoch, {}).indices
        return Selected(pool, indices, pool.rng_keys(indices))

    def _sampled(
        self, parts: list[Rows], ordering: str, epoch: int, order: Order
    ) -> Iterator[Rows]:
        sizes = list(self.sampling_sizes.values() if self.sampling_sizes else map(len, parts))
        if self.weights:
            sizes = turns.sizes_by_weight(list(self.weights.values()), sum(sizes))
        shuffled = self._shuffled_inside(ordering)
        for number, (label, rows) in enumerate(zip(self.datasets, parts, strict=True)):
            start, size = (epoch - 1) * sizes[number], sizes[number]
            if size and not len(rows):
                problem = f"expected sequences to take from {label!r}, found none in epoch {epoch}."
                raise DataError(problem, dataset=self.name)
            if size and label in shuffled:
                stored = np.argsort(rows.identities(np.arange(len(rows))), kind="stable")
                seed = order.seed(1), order.salt, number
                yield Selected(rows, turns.in_shuffled_passes(stored, start, size, seed))
            elif self.sampling_sizes or self.weights:
                yield Selected(rows, np.arange(start, start + size) % max(len(rows), 1))
            else:
                yield rows

    def _read_classes(self, key: str) -> tuple[Indices, Indices] | None:
        """Return the stored sequences' identities, sorted, and their classes, if those last."""
        self._spec_of(key)
        sources = [each for each in descendants(self) if not isinstance(each, Wrapper)]
        rows = self._stored_rows_if_any()
        if rows is None or any(each._varies_by_epoch for each in sources):
            return None
        identities = rows.identities(np.arange(len(rows)))
        ascending = np.argsort(identities)
        return identities[ascending], classes_of(self, rows, key, "balance")[ascending]

    def _balanced(self, pool: Rows, key: str, epoch: int, order: Order) -> Rows:
        if not len(pool):
            return pool
        identities = pool.identities(np.arange(len(pool)))
        if self._stored_classes is None:
            classes = classes_of(self, pool, key, "balance")
        else:
            classes = self._stored_classes[1][self._stored_classes[0].searchsorted(identities)]
        by_class = np.lexsort((identities, classes))
        members = np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1)
        size = round(len(pool) / len(members))
        drawn = [
            turns.in_shuffled_passes(own, (epoch - 1) * size, size, (order.seed(1), order.salt, at))
            for at, own in enumerate(members)
        ]
        return Selected(pool, np.concatenate(drawn))

    def _turns(self, sizes: Sequence[int], ordering: str, epoch: int, order: Order) -> Indices:
        if ordering == "random_dataset":
            return turns.shuffled_turns(sizes, order.seed(epoch))
        if self.interleave_gumbel_scale:
            return turns.noisy_turns(sizes, self.interleave_gumbel_scale, order.seed(epoch))
        return turns.even_turns(sizes)

    def _mix_streams(
        self, parts: dict[str, Rows | Stream], ordering: str, epoch: int, order: Order
    ) -> Stream:
        label = next(label for label, part in parts.items() if isinstance(part, Stream))
        cause = f"{label!r}, which can only be read in order"
        self._refuse(["partition_epoch", "repeat_epoch"], cause)
        if self.weights and ordering in ("random", "random_dataset"):
            weights, seed = list(self.weights.values()), order.seed(epoch)
            draw = functools.partial(turns.by_weight, parts, weights, seed, self.name)
            return Stream(self._own_types(), draw)
        sizing = self.sampling_sizes and not order.is_of_old_run
        if (
            sizing
            or self.balance
            or self.weights
            or ordering not in ("default", *self._own_orderings)
        ):
            found = "sampling_sizes" if sizing else "balance" if self.balance else repr(ordering)
            raise DataError(
                f"with {cause}, expected either weights or the seq_ordering 'default', "
                f"'random_dataset' or 'interleave'; found {found}.",
                dataset=self.name,
            )
        sizes = [count for part in parts.values() if (count := count_of(part)) is not None]
        if ordering == "default":
            mix = functools.partial(turns.in_turn)
        elif len(sizes) == len(parts):
            mix = functools.partial(turns.by_turns, self._turns(sizes, ordering, epoch, order))
        else:  # Noise of scale 1 picks each dataset in proportion to what it has left.
            scale = 1.0 if ordering == "random_dataset" else self.interleave_gumbel_scale or 0.0
            seed = order.seed(epoch)
            mix = functools.partial(turns.by_progress, list(parts), scale, seed, self.name)
        return turns.mixed_stream(parts.values(), self._own_types(), mix)


def _by_name(datasets: Any, dataset: str) -> Mapping[str, DatasetLike]:
    if isinstance(datasets, list | tuple):
        datasets = {str(number): each for number, each in enumerate(datasets)}
    if not isinstance(datasets, Mapping) or isinstance(datasets.get("class"), str | type):
        return {"dataset": datasets}
    if not datasets:
        raise ToolkitValueError(f"Dataset {dataset!r}: expected one or more datasets, found none.")
    return datasets


def _flat_map(data_map: object, dataset: str) -> dict[tuple[str, str], str]:
    entries: list[tuple[object, object]] = []
    for source, target in data_map.items() if isinstance(data_map, Mapping) else ():
        if isinstance(target, Mapping):
            entries += [((source, own), key) for own, key in target.items()]
        else:
            entries.append((source, target))
    flat = {pair: key for own, key in entries if (pair := as_pair(own)) and isinstance(key, str)}
    if not flat or len(flat) < len(entries):
        raise ToolkitValueError(
            f"Dataset {dataset!r}: data_map must map each (dataset, its key) to a new key, as in "
            f"{{('audio', 'data'): 'data'}} or {{'audio': {{'data': 'data'}}}}; found {data_map!r}."
        )
    return flat


class _Mixed(Chained):
    """Parts whose sequences share batches: one gather serves all, where their source can do so."""

    def __init__(self, parts: Sequence[Rows], spec: Mapping[str, Spec]) -> None:
        super().__init__(parts, spec)
        sources, owns = zip(*(part.unwrapped(np.arange(len(part))) for part in parts), strict=True)
        self._together = None
        if len(parts) > 1 and (chained := sources[0].chained_with(sources[1:])) is not None:
            starts = np.cumsum([0, *map(len, sources[:-1])])
            self._together = Selected(chained, np.concatenate(list(map(np.add, owns, starts))))

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        if self._together is not None:
            with contextlib.suppress(DataError):  # The part's own error names its dataset.
                return self._together.gather(indices, pad_values)
        return super().gather(indices, pad_values)
