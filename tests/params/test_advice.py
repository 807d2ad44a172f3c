"""Suggestions for a misplaced key, and values that are refused before anything is built."""

import re

import pytest

from toolkit import ToolkitError, params
from toolkit.datasets import Dataset, DummyDataset, Loader, SplitDataset


def sgd(lr: float = 0.1): ...
def train(loader, dev, optimizer, epochs: int = 1): ...


@pytest.fixture
def tree():
    data = params.of(DummyDataset, input_dim=2, output_dim=3, num_seqs=4)
    loader = params.of(Loader, dataset=data, batch_size=2)
    return params.of(train, loader=loader, dev=loader, optimizer=params.partial(sgd))


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("batch_size=4", "'loader.batch_size' or 'dev.batch_size'?"),
        ("batch-size=4", "'**.batch_size=VALUE'"),
        ("batchsize=4", "'loader.batch_size'"),
        ("learning_rate=1", "Did you mean 'optimizer.lr'?"),
        ("loader.lr=1", "Did you mean 'optimizer.lr'?"),
        ("dev.seq_ordering=random", "Did you mean 'dev.dataset.seq_ordering'?"),
        ("dataset.window=3", "'loader.dataset.window' or 'dev.dataset.window'"),
        ("shuffle=true", 'In loader.dataset, write seq_ordering="random"'),
        ("epoch=3", "Did you mean 'epochs'?"),
    ],
)
def test_an_unknown_key_gets_the_one_that_was_meant(tree, override, advice):
    with pytest.raises(AttributeError, match=re.escape(advice)):
        tree.Override(override)


def test_so_it_does_where_hydra_composes_the_file(write):
    pytest.importorskip("hydra")
    with pytest.raises(ToolkitError) as caught:
        params.load(write("a.yaml", "defaults: [_self_]\ndata: {batch_size: 2}"), "batch_size=4")
    assert "Did you mean 'data.batch_size'?" in caught.value.__notes__[0]


def test_all_values_that_a_target_would_refuse_are_listed_with_their_keys(tree):
    tree.Override("loader.batch_size=0", "dev.dataset.seq_ordering=shuffle", "dev.chunking=a:b")
    with pytest.raises(ToolkitError, match="3 faults") as caught:
        tree.Instantiate()
    assert re.search(r"loader.batch_size \(command line\).*1 or more", str(caught.value))
    assert re.search(r"dev.dataset.seq_ordering .*Did you mean 'random'\?", str(caught.value))


class Forwards(Dataset):
    def __init__(self, seq_ordering: str = "random", **options):
        options.setdefault("window", 3)
        super().__init__(seq_ordering=seq_ordering, **options)


class Reinterprets(Dataset):
    def __init__(self, seq_ordering: str = "mine", **options):
        self.seconds = options.pop("window", 0)
        super().__init__(**options)


@pytest.mark.parametrize("values", [{"seq_ordering": "own"}, {"window": 0}])
def test_a_subclass_is_held_only_to_what_it_hands_up(values):
    assert params.of(Reinterprets, **values).Instantiate().seconds == 0
    with pytest.raises(ToolkitError, match=r"test_advice.py:\d+\): Dataset 'Forwards'"):
        params.partial(Forwards, **values).Instantiate()


def fit(train: Loader, valid, test: Loader | None = None, dropout=None): ...


def loader_of(part):
    data = params.of(DummyDataset, input_dim=2, output_dim=3, num_seqs=40)
    return params.of(Loader, dataset=params.of(SplitDataset, dataset=data, part=part), batch_size=2)


def test_a_pattern_passes_over_a_part_that_is_named_as_the_setting_inside_it():
    tree = params.of(fit, train=loader_of("train"), valid=loader_of("valid"))
    tree.Override("**.valid=0.25", "**.test=0.125")
    for loader in (tree.train, tree.valid):
        assert (loader.dataset.valid, loader.dataset.test) == (0.25, 0.125)
    assert tree.test is None


@pytest.mark.parametrize(
    ("valid", "key"),
    [
        ([loader_of("valid")], "valid[0].dataset.valid"),
        ({"a": loader_of("valid")}, "valid.a.dataset.valid"),
        ({"class": "SplitDataset", "valid": 0.1}, "valid.valid"),
        (params.ref("train"), "valid.dataset.valid"),
    ],
)
@pytest.mark.parametrize("share", ["0.25", "${dropout}"])
def test_so_it_does_in_whatever_form_the_part_has(valid, key, share):
    tree = params.of(fit, train=loader_of("train"), valid=valid, dropout=0.25)
    assert tree.Override(f"**.valid={share}").Get(key) == 0.25


def noisy(dropout: float | Loader = 0.5, inner=None): ...


@pytest.mark.parametrize("target", [noisy, lambda dropout=0.5, inner=None: None])
def test_a_part_without_a_match_inside_is_neither_replaced_nor_passed_over(target):
    tree = params.of(target, dropout=loader_of("train"), inner=params.of(noisy))
    with pytest.raises(ToolkitError, match=r"also matches dropout, .* inner\.dropout=VALUE"):
        tree.Override("**.dropout=0")
    assert tree.inner.dropout == 0.5


def test_a_pattern_can_still_take_parts_away():
    tree = params.of(fit, train=loader_of("train"), valid=None, dropout=params.of(sgd))
    assert tree.Override("**.dropout=None").dropout is None
