import json
import os
import sys

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from toolkit import ToolkitError, params

FILES = {
    "train.yaml": """
        defaults:
          - _self_
          - model: small
          - model@teacher: small
          - experiment: null
          - optional local: default
          - override hydra/job_logging: disabled
        seed: 1
        amp: no
        class_names: {class: dog, from: en}
        name: run-${seed}-${model.days}
        same: ${model}
        sizes: ["${seed}", 2]
        picked: ${oc.select:absent,5}
        """,
    "model/small.yaml": "_target_: datetime.timedelta\ndays: 1\nhours: ${seed}\n",
    "model/large.yaml": "defaults: [small, _self_]\n\ndays: 100\n",
    "experiment/long.yaml": """
        # @package _global_
        defaults:
          - override /model: large
        model:
          minutes: 30
        seed: 2
        """,
}


@pytest.fixture
def project(write, tmp_path):
    for name, text in FILES.items():
        write(f"conf/{name}", text)
    return tmp_path / "conf" / "train.yaml"


def as_hydra_spells_it(value):
    if not isinstance(value, dict):
        return value
    return {"_target_" if k == "cls" else k: as_hydra_spells_it(v) for k, v in value.items()}


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["experiment=long", "seed=3"],
        ["model@teacher=large", "+extra.x=[1,2]", "++seed=4", "~amp", "~teacher.hours"],
    ],
)
def test_the_values_are_hydras_also_inside_a_program_that_uses_hydra(project, overrides):
    with hydra.initialize_config_dir(str(project.parent), version_base="1.3"):
        tree = params.load(project, *overrides)
        expected = OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)
    assert as_hydra_spells_it(tree.ToDict()) == expected
    assert not HydraConfig.initialized()


def test_each_value_has_its_files_and_lines(project):
    tree = params.load(project, "experiment=long", "seed=3")

    def origins(key):
        return [(o.value, o.where.removeprefix(f"{project.parent}/")) for o in tree.Origins(key)]

    assert origins("model.days") == [(1, "model/small.yaml:2"), (100, "model/large.yaml:3")]
    assert origins("model.minutes") == [(30, "experiment/long.yaml:5")]
    assert origins("teacher.days") == [(1, "model/small.yaml:2")]
    assert origins("same.days") == [(100, "train.yaml:12")]
    assert origins("seed") == [
        (1, "train.yaml:8"),
        (2, "experiment/long.yaml:6"),
        (3, "command line"),
    ]


def test_references_follow_later_overrides_and_our_own_overrides_work(project):
    tree = params.load(project, "*.days=7").Override("seed=5")
    assert (tree.sizes, tree.model.hours, tree.teacher.days) == ([5, 2], 5, 7)
    assert tree.model.Instantiate().seconds == 5 * 3600


def test_hydras_own_resolvers_work_without_its_plug_ins_and_make_no_folder(write, tmp_path):
    file = write(
        "a.yaml",
        f"""
        defaults: [_self_, override hydra/job_logging: not_installed]
        hydra: {{run: {{dir: "{tmp_path}/out/${{hydra.job.name}}"}}}}
        out: ${{hydra:runtime.output_dir}}
        cwd: ${{hydra:runtime.cwd}}
        year: ${{now:%Y}}
        own: ${{custom:1}}
        """,
    )
    tree = params.load(file)
    assert (tree.out, tree.cwd, len(tree.year)) == (f"{tmp_path}/out/a", os.getcwd(), 4)
    assert not (tmp_path / "out").exists()
    with pytest.raises(ToolkitError, match=r"own \(.*a\.yaml:6\).*custom"):
        tree.Get("own")


def test_a_package_in_the_search_path_is_read_but_not_imported(write, tmp_path):
    write("shared_conf/__init__.py", "raise SystemExit('imported')")
    write("shared_conf/db/fast.yaml", "port: 1")
    file = write(
        "conf/a.yaml", "defaults: [db: fast, _self_]\nhydra: {searchpath: ['pkg://shared_conf']}"
    )
    assert params.load(file).Origins("db.port") == [(1, f"{tmp_path}/shared_conf/db/fast.yaml:1")]
    assert "shared_conf" not in sys.modules


def test_a_group_can_be_added_to_a_file_without_defaults(project, write):
    assert params.load(write("conf/bare.yaml", "seed: 9"), "+model=large").model.days == 100


def test_children_stay_unbuilt_where_the_file_says_so(write):
    text = "defaults: []\n_target_: builtins.dict\n_recursive_: false\n"
    text += "n: 1\na: {_target_: x, b: '${n}'}"
    assert params.load(write("a.yaml", text)).Instantiate()["a"] == {"_target_": "x", "b": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [("model=hug", "(?s)model/hug.*large"), ("sed=1", r"\+sed=1"), ("seed=(", "cannot compose")],
)
def test_hydras_refusals_are_ours(project, override, message):
    with pytest.raises(ToolkitError, match=message):
        params.load(project, override)


def test_the_commands_take_groups(write, cli, tmp_path):
    write("job_code.py", "def job(size, seed):\n    print('got', size['n'])")
    write("conf/job.yaml", "defaults: [_self_, size: s]\n_target_: job_code.job\nseed: 1")
    write("conf/size/s.yaml", "n: 1")
    write("conf/size/l.yaml", "n: 9")
    assert "OK" in cli("check", "conf/job.yaml", "size=l").stdout
    assert "got 9" in cli("run", "conf/job.yaml", "size=l", "--dir", "run").stdout
    assert json.loads(cli("diff", "conf/job.yaml", "run", "--json").stdout) == [
        {"key": "size", "a": "{'n': 1}", "b": "{'n': 9}"}
    ]


def test_each_job_of_a_sweep_has_its_own_output_folder(write, cli, tmp_path):
    write("a.yaml", "defaults: []\n_target_: builtins.dict\nn: 0\nout: ${hydra:runtime.output_dir}")
    assert cli("sweep", "a.yaml", "n=1", "--dir", "sweep").returncode == 0
    (run,) = (tmp_path / "sweep").glob("1*")
    assert params.load(run).out == str(run / "outputs")


def test_a_programs_run_differs_from_its_file_by_its_overrides_alone(write, python, cli):
    write("conf/job.yaml", "defaults: [_self_, model: a]\nout: ${hydra:runtime.output_dir}")
    write(
        "conf/model/a.yaml",
        """
        _target_: builtins.dict
        _convert_: all
        sizes: {inner: 1, outer: 2}
        make: {_target_: builtins.list, _partial_: true}
        """,
    )
    script = """
        import hydra
        from toolkit import runs

        @hydra.main(config_path="conf", config_name="job", version_base="1.3")
        def main(cfg):
            with runs.start(cfg, dir="run"):
                pass

        main()
        """
    python(write("job.py", script), "model.sizes.outer=3", "model.make._target_=builtins.set")
    done = cli("diff", "conf/job.yaml", "run", "--json")
    assert json.loads(done.stdout) == [
        {"key": "model.sizes.outer", "a": "2", "b": "3"},
        {"key": "model.make._target_", "a": "'builtins.list'", "b": "'builtins.set'"},
    ]
    assert done.stderr.endswith("cannot be saved: out\n")


def test_an_override_after_a_pattern_wins_over_it(write):
    file = write("job.yaml", "defaults: [_self_]\nbody: {drop: 0.5}\nhead: {drop: 0.5}")
    tree = params.load(file, "**.drop=0.0", "head.drop=0.1")
    assert (tree.body.drop, tree.head.drop) == (0.0, 0.1)
