"""What all wrappers share: building children, and asking them together."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

from toolkit._errors import ToolkitKeyError, ToolkitTypeError, ToolkitValueError, add_note
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Spec, ignoring
from toolkit.datasets._core._checks import spec_difference
from toolkit.datasets._core._rows import Fingerprint, Rows
from toolkit.datasets._dataset import Dataset, DatasetLike, as_dataset
from toolkit.datasets._order import Inherited


class Wrapper(Dataset):
    """A dataset of other datasets. A subclass sets `spec` and defines `_rows_in_epoch`."""

    _wraps_datasets = True
    _checks_labels = False
    _instead_of_getitem = "To change its sequences, wrap it in a PostprocessingDataset."
    _children: Mapping[str, Dataset]

    @functools.cached_property
    def _corpus(self) -> Rows:  # type: ignore[override]
        return self._rows_in_epoch(1, self._order_options)

    @property
    def _ordering_children(self) -> Iterable[Dataset]:
        """The children whose own epochs are used, not only their stored sequences."""
        return self._children.values()

    @property
    def _num_shards(self) -> int:
        return max([super()._num_shards, *(child._num_shards for child in self._ordering_children)])

    @property
    def _varies_by_epoch(self) -> bool:
        return any(child._varies_by_epoch for child in self._children.values())

    @property
    def _epochs_per_pass(self) -> int:
        # Where children differ, going on to the end of one would repeat another.
        counts = {child._epochs_per_pass for child in self._ordering_children}
        return max(counts) if len(counts) == 1 and counts != {1} else super()._epochs_per_pass

    def _ignores_run_seed(self, parent: Inherited) -> bool:
        handed = self._order_options.under(parent).handed_down(shard=False)
        inside = (child._ignores_run_seed(handed) for child in self._ordering_children)
        return super()._ignores_run_seed(parent) or any(inside)

    def _data_fingerprint(self) -> Fingerprint:
        return {
            f"{label}.{field}": value
            for label, child in self._children.items()
            for field, value in child._fingerprint().items()
        }

    def _origins_of(self, key: str) -> list[tuple[Dataset, str]]:
        """Return the children that a key's values come from, each with its own name for it."""
        spec = self.spec[key]
        return [
            (child, key)
            for child in self._children.values()
            if key in child.spec and child.spec[key].num_classes == spec.num_classes
        ]

    def _build_child(self, label: str, child: DatasetLike) -> Dataset:
        try:
            return as_dataset(child)
        except Exception as error:
            add_note(error, f"While building {label!r}, a part of dataset {self.name!r}")
            raise

    def _build_named(
        self, datasets: Mapping[str, DatasetLike], used: Collection[str]
    ) -> dict[str, Dataset]:
        """Build the children that `used` names, in the order of their names."""
        if not isinstance(datasets, Mapping):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: datasets must be a dict from name to dataset; "
                f"found a {type(datasets).__name__}."
            )
        for label in used:
            if label not in datasets:
                raise ToolkitKeyError(
                    f"Dataset {self.name!r}: {label!r} is not among its datasets "
                    f"{list(datasets)}.{did_you_mean(label, datasets)}"
                )
        for label in datasets:
            if label not in used:
                self._warn_no_effect(f"datasets[{label!r}]", "data_map takes nothing from it")
        return {label: self._build_child(label, datasets[label]) for label in sorted(set(used))}

    def _child_spec(self, label: str, key: str, option: str) -> Spec:
        spec = self._children[label].spec
        if key not in spec:
            raise DataError(
                f"{option} expects this key in {label!r}, which has only {list(spec)}."
                f"{did_you_mean(key, spec)}",
                dataset=self.name,
                key=key,
            )
        return spec[key]

    def _common_spec(self, key: str, specs: Mapping[str, Spec]) -> Spec:
        """Return the type that several children give one key, with the most that is known."""
        label = max(
            specs, key=lambda each: (bool(specs[each].num_classes), bool(specs[each].labels))
        )
        for other, spec in specs.items():
            if difference := spec_difference(specs[label], spec):
                raise DataError(
                    f"expected the same type from {label!r} and {other!r}, found {difference}.",
                    dataset=self.name,
                    key=key,
                )
        ignored = [each for spec in specs.values() for each in spec.ignore_labels]
        return ignoring(ignored, {key: specs[label]})[key]

    def _require_default_order(self, advice: str) -> None:
        if self.seq_ordering != "default":
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected seq_ordering='default', found "
                f"{self.seq_ordering!r}. {advice}"
            )

    def _warn_of_own_order(self, reason: str, *, effective: Collection[str] = ()) -> None:
        for option in self._order_options.given():
            if option not in effective:
                self._warn_no_effect(option, reason)

    def _warn_of_child_order(self, label: str, reason: str) -> None:
        for dataset in descendants(self._children[label], ordering=True):
            order = dataset._order_options
            sharded = ["_num_shards"] if order.shard.total > 1 else []
            for option in [*order.given(), *sharded]:
                if option != "fixed_random_seed" or not dataset._varies_by_epoch:
                    self._warn_no_effect(f"{option} of {label!r}", reason)

    def _warn_of_declared_types(self, **given: object) -> None:
        for option, value in given.items():
            if value is not None:
                self._warn_no_effect(option, "each key has the type that its dataset gives it")


def descendants(dataset: Dataset, *, ordering: bool = False) -> Iterator[Dataset]:
    """Yield a dataset and all that it wraps, or with `ordering`, all that shape its order."""
    yield dataset
    if isinstance(dataset, Wrapper):
        for child in dataset._ordering_children if ordering else dataset._children.values():
            yield from descendants(child, ordering=ordering)
