"""A program's own config object, given to `runs.start`."""

import argparse
import dataclasses
import threading

import pytest
from omegaconf import OmegaConf

from toolkit import params, runs


@dataclasses.dataclass
class Layer:
    dim: int = 4


@dataclasses.dataclass
class Settings:
    lr: float
    layers: list


def saved(config, folder):
    with runs.start(config, dir=folder):
        pass
    assert params.load(folder / "params.txt") == params.load(folder / "params.pb")
    return params.load(folder)


@pytest.mark.parametrize(
    "config",
    [
        {"lr": 0.1, "layers": [{"dim": 4}]},
        Settings(0.1, [Layer()]),
        argparse.Namespace(lr=0.1, layers=[argparse.Namespace(dim=4)]),
        OmegaConf.create({"lr": "${oc.decode:'0.1'}", "layers": [{"dim": 4}]}),
    ],
    ids=["mapping", "dataclass", "namespace", "DictConfig"],
)
def test_each_kind_of_object_is_saved_as_the_same_tree(tmp_path, config):
    assert saved(config, tmp_path / "run").ToDict(flat=True) == {"lr": 0.1, "layers[0].dim": 4}


def test_odd_keys_and_values_do_not_stop_a_run(tmp_path):
    config = {"a.b": 1, "a_b": 2, 3: "x", "cls": "y", "Copy": 5, "lock": threading.Lock()}
    config["itself"] = config
    tree = saved(config, tmp_path / "run")
    assert [tree.Get(key) for key in ("a_b_", "a_b", "3", "cls", "Copy")] == [1, 2, "x", "y", 5]


def test_interpolations_without_a_lasting_value_are_kept_as_typed(tmp_path):
    config = {"a": 1, "b": "${a}", "c": "${gone}", "d": "${now:%S}", "e": "${own:1}", "f": "???"}
    tree = saved(OmegaConf.create(config), tmp_path / "run")
    assert (tree.b, tree.d, tree.e) == (1, "${now:%S}", "${own:1}")


SCRIPT = """
    import dataclasses
    from omegaconf import OmegaConf
    from toolkit import runs

    @dataclasses.dataclass(frozen=True)
    class Fixed:
        n: int = 1

    @dataclasses.dataclass
    class Typed:
        amp: bool | None = None
        name: str | None = None

    hydra = OmegaConf.create(dict(a=1, b="${a}", rows=[dict(x=1)]), flags=dict(struct=True))
    config = dict(fixed=Fixed(), typed=Typed(), hydra=hydra, f=lambda: 0)
    with runs.start(config, dir="run"):
        print("got", config["hydra"].b, config["hydra"].rows[0].x, config["f"]())
        print(config["typed"], hydra.get("new"))
"""


def test_a_resumes_overrides_reach_the_programs_object_unless_it_is_frozen(write, python, cli):
    assert "got 1 1 0" in python(write("train.py", SCRIPT)).stdout
    overrides = ["hydra.a=2", "hydra.rows[0].x=3", "+hydra.new=4", "typed.amp=no", "typed.name=7"]
    assert "got 2 3 0\nTyped(amp=False, name='7') 4" in cli("resume", "run", *overrides).stdout
    refused = cli("resume", "run", "fixed.n=2")
    assert refused.stderr.startswith("error: Cannot override fixed.n: the program's Fixed is")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
