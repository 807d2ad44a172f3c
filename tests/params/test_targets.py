import dataclasses
import functools
import sys

import attrs
import pydantic
import pytest

from toolkit import params
from toolkit.registry import Registry


@dataclasses.dataclass
class Plain:
    widths: list[int] = dataclasses.field(default_factory=lambda: [8])


@attrs.define
class Attrs:
    _widths: list[int] = attrs.field(factory=lambda: [8])
    depth: int = attrs.Factory(lambda self: len(self._widths), takes_self=True)


class Model(pydantic.BaseModel):
    sizes: list[int] = pydantic.Field(default_factory=lambda: [8], validation_alias="widths")


@pydantic.dataclasses.dataclass
class Checked:
    widths: list[int] = pydantic.Field(default_factory=lambda: [8])


@pydantic.validate_call
def validated(widths: list[int] = pydantic.Field(default_factory=lambda: [8])):  # noqa: B008
    return widths


@pytest.mark.parametrize(
    "target", [Plain, Attrs, Model, Checked, validated, functools.partial(Plain)], ids=range(6)
)
def test_a_default_factory_gives_its_value(target):
    tree = params.of(dict, inner=params.of(target), widths=params.ref("inner.widths"))
    assert tree.Instantiate()["widths"] == [8]


def test_a_factory_that_needs_the_other_arguments_is_left_to_the_target():
    tree = params.of(Attrs, widths=[1, 2, 3])
    assert "depth" not in tree.ToDict()
    assert tree.Instantiate().depth == 3


def test_a_subclass_with_its_own_default_does_not_get_the_factory():
    class Narrow(Plain):
        def __init__(self, widths=(1,)):
            super().__init__(widths)

    assert params.of(Narrow).widths == (1,)


@pytest.mark.parametrize(
    ("a", "b", "is_same"),
    [
        ("zoo.Net", "zoo.v2.Net", False),
        ("zoo.Net", "zoo.v1.Net", True),
        ("zoo.Block", "zoo.v2.Block", True),
        ("zoo.v1.Net", "zoo.v1:Net", True),
        ("absent.Net", "absent.v2.Net", False),
        ("Net\nimport: zoo.v1", "zoo.Net", True),
        ("Net\nimport: zoo.v1", "zoo.v2.Net", False),
        ("Net\nimport: zoo.v1", "Net\nimport: zoo.v2", False),
        ("HDFDataset", "toolkit.datasets.HDFDataset", True),
        ("HDFDataset", "zoo.HDFDataset", False),
    ],
)
def test_two_names_are_equal_only_if_they_lead_to_one_target(write, a, b, is_same):
    write("zoo/__init__.py", "from .v2 import *\nfrom .v1 import Net")
    write("zoo/v1.py", "class Net: ...")
    write("zoo/v2.py", "class Net: ...\nclass Block: ...")
    first, second = (params.load(write(f"{i}.yaml", f"class: {x}")) for i, x in enumerate([a, b]))
    assert (first == second) is is_same
    assert "zoo" not in sys.modules


def test_diff_knows_a_run_by_the_name_in_its_file_and_says_what_it_cannot_compare(write, cli):
    write("plugins.py", "import nets")
    write("nets.py", "from toolkit.registry import MODELS\n@MODELS.register('big')\ndef net(): ...")
    write("a.yaml", "import: plugins\nclass: big")
    assert cli("run", "a.yaml", "--dir", "run").returncode == 0
    assert cli("diff", "run", "a.yaml").stdout == "No differences.\n"
    for name in "bc":
        write(f"{name}.py", f"from toolkit.params import of\nconfig = lambda: of(lambda: {name!r})")
    assert "Not compared" in cli("diff", "b.py", "c.py").stderr


def test_an_annotation_that_only_type_checkers_can_resolve_takes_anything(write):
    # Before Python 3.14, such a module needs the import from `__future__`.
    header = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    file = write(
        "lazy_annotations.py",
        f"""
        {header}
        import dataclasses, os, typing
        from toolkit import params
        if typing.TYPE_CHECKING:
            from missing import Tensor

        @dataclasses.dataclass
        class Base:
            size: int = 1
            weight: Tensor | None = None

        class Child(Base):
            def __init__(self, *args: Tensor, **options: Tensor) -> Tensor:
                super().__init__(*args, **options)

        def train(child: Child, path: os.OnlyInStubs = None, steps: int = 0):
            return child, steps

        def config():
            return params.of(train, child=params.of(Child, weight="any"))
        """,
    )
    tree = params.load(file, "child.size=1e1", "steps=1e1")
    child, steps = tree.Instantiate()
    assert repr((child.size, child.weight, steps)) == "(10, 'any', 10)"
    assert Registry(child=type(child)).build("child", size=3).size == 3


def test_a_frozen_exception_passes_through_a_build():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def fail():
        raise FrozenError(7)

    for build in (params.of(dict, a=params.of(fail)).Instantiate, Registry(f=fail).build):
        with pytest.raises(FrozenError) as caught:
            build(**({"obj_type": "f"} if build.__name__ == "build" else {}))
        assert "While building" in caught.value.__notes__[0]
