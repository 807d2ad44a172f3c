"""The same calls on Lingvo's `hyperparams` and on ours. scripts/lingvo_peer.py has the set-up."""

import collections
import dataclasses
import enum
import json
import os
import runpy

import numpy as np
import pytest
from google.protobuf import duration_pb2

from toolkit import params

pytestmark = pytest.mark.skipif("LINGVO_PATH" not in os.environ, reason="needs Lingvo's wheel")

Point = collections.namedtuple("Point", "y x")
Color = enum.Enum("Color", "RED GREEN")


@dataclasses.dataclass
class Size:
    width: int
    unit: str


@pytest.fixture(scope="module")
def lingvo(repo):
    return runpy.run_path(str(repo / "scripts/lingvo_peer.py"))["import_hyperparams"]()


def node(module, **values):
    tree = module.Params()
    for name, value in values.items():
        tree.Define(name, value, "")
    return tree


def sample(m, n=1):
    return node(
        m,
        number=n,
        rate=0.25 * n,
        text='it\'s "two"\nlines',
        nothing=None,
        flag=n == 1,
        items=[n, "a", (2, None)],
        empty=[],
        table={"b": n, "a": {"c": "x"}},
        color=Color(n),
        size=Size(n, "px"),
        point=Point(n, 2),
        function=json.dumps,
        message=duration_pb2.Duration(seconds=n),
        child=node(m, inner=node(m, depth=n)),
        layers=[node(m, dim=i * n) for i in range(1 + n)],
        by_name={"k": node(m, dim=n)},
        pairs=[("first", node(m, dim=n))],
    )


def test_texts_are_the_same(lingvo):
    ours, theirs = sample(params), sample(lingvo)
    for tree in (ours, theirs):
        tree.Define("array", np.eye(2) / 3, "")
    assert ours.ToText(True, "=") == theirs.ToText(True, "=")
    assert ours.ToTextWithTypes() == theirs.ToTextWithTypes()
    assert str(ours.Delete("pairs")) == str(theirs.Delete("pairs"))
    assert (dir(ours), len(ours), ours.GetKeys()) == (dir(theirs), len(theirs), theirs.GetKeys())


def test_diffs_are_the_same(lingvo):
    assert sample(params).TextDiff(sample(params, 2)) == sample(lingvo).TextDiff(sample(lingvo, 2))


def test_visits_are_the_same(lingvo):
    def events(tree):
        seen = []
        tree.Visit(
            lambda key, value: seen.append(("leaf", key)),
            lambda key, value: seen.append(("enter", key)) or key != "child",
            lambda key, value: seen.append(("exit", key)),
        )
        return seen

    assert events(sample(params)) == events(sample(lingvo))


def test_lingvos_fields_are_filled_as_lingvo_fills_them(lingvo):
    expected = sample(lingvo).ToProto()
    found = type(expected).FromString(sample(params).ToProto().SerializeToString())
    found.DiscardUnknownFields()
    assert found == expected
    assert lingvo.Params.FromProto(found) == lingvo.Params.FromProto(expected)


def test_lingvos_message_is_read(lingvo):
    assert params.Params.FromProto(sample(lingvo).ToProto()) == sample(params)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda p: p.Get("child.nope"),
        lambda p: p.Get("number.x"),
        lambda p: p.Get("layers[7].dim"),
        lambda p: p.Set(nope=1),
        lambda p: p.Delete("nope"),
        lambda p: p.Define("number", 1, ""),
        lambda p: p.Define("Bad name", 1, ""),
        lambda p: p.Define(None, 1, ""),
        lambda p: p.FromText("no separator"),
        lambda p: p.FromText("number : x"),
        lambda p: p.FromText("nope : 1"),
        lambda p: (p.Freeze(), p.Copy().Set(number=2)),
        hash,
    ],
)
def test_mistakes_raise_the_same_kinds(lingvo, mistake):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        mistake(sample(lingvo))
    with pytest.raises(theirs.type):
        mistake(sample(params))
