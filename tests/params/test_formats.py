import collections
import dataclasses
import enum
import functools
import json
import math
import pickle
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from google.protobuf import duration_pb2
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from toolkit import ToolkitError, params
from toolkit.datasets import Loader
from toolkit.params import of, partial, ref

Color = enum.Enum("Color", "RED GREEN")
Access = enum.IntFlag("Access", "READ WRITE")
Point = collections.namedtuple("Point", "y x")
SAMPLES = Path(__file__).parent / "samples"

both_formats = pytest.mark.parametrize("suffix", [".txt", ".pb"])


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


@pytest.fixture(scope="module")
def reload(tmp_path_factory):
    def reload(tree, suffix):
        params.save(tree, folder / f"tree{suffix}")
        return params.load(folder / f"tree{suffix}")

    folder = tmp_path_factory.mktemp("saved")
    return reload


def exactly(value):
    """Describe a value and its types, without the code under test."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(exactly(k), exactly(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exactly(item)) for item in value)
    if isinstance(value, params.Params):
        return exactly(dict(value.IterParams()))
    return (Box, exactly(value.content)) if isinstance(value, Box) else (type(value), repr(value))


def plain_node(values):
    tree = params.Params()
    for name, value in values.items():
        tree.Define(name, value, "")
    return tree


keys = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(st.characters())
    | st.binary()
    | st.sampled_from([*Color, int, math.sqrt, PurePosixPath("a b"), "# default", "a']: b"])
)
values = st.recursive(
    keys
    | st.floats()
    | st.complex_numbers()
    | st.frozensets(keys)
    | st.sets(keys)
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(keys, inner)
        | st.dictionaries(st.sampled_from(["a", "b"]), inner).map(plain_node)
        | st.builds(Box, inner)
        | st.builds(Point, inner, inner)
    ),
    max_leaves=8,
)


@both_formats
@given(value=values)
def test_any_value_reads_back_with_its_type(reload, suffix, value):
    tree = plain_node({"x": value})
    back = reload(tree, suffix)
    assert back == tree
    assert exactly(back.x) == exactly(value)


@both_formats
def test_library_values_read_back(reload, suffix):
    items = [
        *(2**70, -0.0, 1e39, 1e-50, range(1, 9, 2), Path("a"), Access.READ | Access.WRITE),
        *(np.float32(0.1), np.bool_(False), np.dtype(">i2"), np.arange(2000) / 3, np.float32),
        *(torch.bfloat16, torch.device("cpu"), torch.nn.functional.gelu, torch.relu, np.tanh),
        *(
            duration_pb2.Duration(seconds=3),
            functools.partial(int, base=2),
            json.JSONEncoder.encode,
        ),
        collections.OrderedDict(b=1, a=2),
    ]
    assert exactly(reload(plain_node({"x": items}), suffix).x) == exactly(items)


@both_formats
def test_calls_references_and_deep_trees_read_back(reload, suffix):
    tree = of(dict, n=2 * ref("size") - 1)
    for level in range(100):
        tree = of(dict, child=[tree] if level % 2 else tree)
    tree.Set(size=3, opt=partial(torch.optim.SGD))
    back = reload(tree, suffix)
    assert back == tree
    assert back.ToText() == tree.ToText()
    assert back.Override("size=5").Get("child[0].child." * 50 + "n") == 9
    assert back.Instantiate()["opt"].func is torch.optim.SGD
    assert params.Params().FromText(tree.ToText(lossless=True)) == tree


@both_formats
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(tmp_path, suffix):
    file = tmp_path / f"tree{suffix}"
    file.write_text("old")
    with pytest.raises(ToolkitError, match=r"child\.hooks\[1\] \(a lambda\)"):
        params.save(of(dict, child=of(dict, hooks=[1, lambda: 0])), file)
    assert file.read_text() == "old"


@both_formats
def test_saved_values_win_over_todays_defaults(write, tmp_path, suffix):
    source = """
        from toolkit import params
        def train(lr=%s, hook=lambda: 7%s):
            return locals()
        def config():
            return params.of(train)
    """
    params.save(params.load(write("evolving.py", source % (1, ", old=0"))), tmp_path / f"a{suffix}")
    params.load(write("evolving.py", source % (2, ", new=3")))
    built = params.load(tmp_path / f"a{suffix}").Instantiate()
    assert (built["lr"], built["hook"](), built["new"]) == (1, 7, 3)


def test_the_proto_keeps_origins_and_help(reload):
    tree = partial(torch.optim.SGD, lr=0.1).Override("lr=0.2")
    assert reload(tree, ".pb").Origins("lr") == tree.Origins("lr")
    assert tree.ToProto().items["lr"].float_val == pytest.approx(0.2)
    assert b"learning rate" in tree.ToProto().SerializeToString()


def test_no_private_module_is_named():
    tree = of(Loader)
    assert "toolkit.datasets:Loader" in tree.ToText(lossless=True)
    assert b"._lo" not in tree.ToProto().SerializeToString()


@both_formats
def test_files_of_format_1_open(suffix):
    assert params.load(SAMPLES / f"format1{suffix}") == of(
        dict,
        size=3,
        twice=2 * ref("size"),
        layers=[partial(json.dumps, indent=2), None],
        data={"path": PurePosixPath("a/b"), 1: {0.1}, "array": np.eye(2, dtype="float32")},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# toolkit params, format 2\n", "format 2.*Upgrade"),
        ("# toolkit params, format 1\nx : __import__('os').getcwd()\n", r"bad\.txt:2: x"),
        ("# toolkit params, format 1\nx : 1\n\nx : 2\n", r"bad\.txt:4: x is set twice"),
        ("# toolkit params, format 1\nx : record('os:getcwd', [])\n", "should be a dataclass"),
    ],
)
def test_a_bad_text_file_is_refused(write, text, message):
    with pytest.raises(ToolkitError, match=message):
        params.load(write("bad.txt", text)).Get("x")


def test_a_damaged_proto_is_refused(tmp_path):
    (tmp_path / "cut.pb").write_bytes((SAMPLES / "format1.pb").read_bytes()[:50])
    with pytest.raises(ToolkitError, match=r"cut\.pb.*damaged"):
        params.load(tmp_path / "cut.pb")


MISSING = object()


def with_odd_defaults(marker=MISSING, hook=lambda: 1):
    return marker is MISSING, hook()


def test_defaults_that_cannot_be_saved_come_from_the_target(reload):
    tree = of(with_odd_defaults)
    for back in (pickle.loads(pickle.dumps(tree)), reload(tree, ".txt"), reload(tree, ".pb")):
        assert back == tree
        assert back.marker is MISSING
        assert back.Instantiate() == (True, 1)


def test_text_that_went_through_an_editor_still_opens(tmp_path):
    text = "\ufeff# mine\r\n\r\n#toolkit\xa0params, format 1\r\nx\xa0: {1: None}  # why\r\n"
    (tmp_path / "edited.txt").write_bytes(text.encode())
    assert params.load(tmp_path / "edited.txt").x == {1: None}


@pytest.mark.parametrize("name", ["part.txt", "part.pb"])
def test_a_part_of_a_tree_is_saved_with_the_values_that_it_refers_to(node, tmp_path, name):
    part = node(dim=2 * params.ref("width"), hidden=4 * params.ref(".dim"))
    tree = node(width=3, model=part)
    params.save(tree.model, tmp_path / name)
    saved = params.load(tmp_path / name)
    assert (saved.dim, saved.Set(dim=1).hidden, tree.Set(width=5).model.dim) == (6, 4, 10)
