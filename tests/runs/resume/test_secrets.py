"""What is shown as `<hidden>` is nowhere on disk, and is never handed back as a value."""

import json

import pytest

KEY = "MadeUp1234567890"
CONFIG = """
from toolkit import params

def train(api_key: str = "", pad_token: str = "", url: str = "", path: str = ""):
    print("got", api_key, pad_token, url, path)
    raise ValueError(f"refused {api_key} {url}")

def config():
    return params.of(train)
"""
SCRIPT = """
import argparse
from toolkit import runs

parser = argparse.ArgumentParser()
parser.add_argument("-k", "--api-key")
parser.add_argument("--lr", type=float, default=0.1)
arguments = parser.parse_args()
with runs.start(arguments, dir="run"):
    print("got", arguments.api_key, arguments.lr)
"""


@pytest.fixture
def leaks(contents):
    return lambda: [path.name for path, data in contents("run").items() if KEY.encode() in data]


@pytest.mark.parametrize("override", [f"api_key={KEY}", f"url=https://me:{KEY}@localhost/x"])
def test_a_secret_override_must_be_given_again(cli, write, leaks, override):
    assert KEY in cli("run", write("job.py", CONFIG), override, "--dir", "run").stdout
    for command in ("resume", "replay"):
        refused = cli(command, "run")
        assert refused.returncode == 2
        assert refused.stderr.endswith(f" {override.replace(KEY, 'VALUE')}\n")
    assert "same failure" in cli("replay", "run", override).stdout
    assert KEY in cli("resume", "run", override).stdout
    assert leaks() == []


def test_a_secret_in_the_config_file_comes_from_there_again(cli, write, leaks):
    job = write("job.py", CONFIG.replace("of(train)", f"of(train, api_key={KEY!r})"))
    cli("run", job, "--dir", "run")
    assert f"got {KEY}" in cli("resume", "run").stdout
    assert leaks() == []


def test_a_replay_hides_a_secret_that_only_the_config_names(cli, write):
    write("job.py", "def train(**db): raise ValueError(*db.values())")
    cli("run", write("job.yaml", f"class: job.train\npassword: {KEY}"), "--dir", "run")
    replayed = cli("replay", "run")
    assert "same failure" in replayed.stdout
    assert KEY not in replayed.stdout + replayed.stderr


def test_a_secret_that_is_no_setting_is_not_in_the_copy_of_the_code(cli, write, leaks, tmp_path):
    job = write("job.py", f"{CONFIG}\ndict(api_key={KEY!r}, pad_token='[PAD]')")
    cli("run", job, "--dir", "run")
    assert "pad_token='[PAD]'" in (tmp_path / "run/config/job.py").read_text()
    assert leaks() == []


def test_ordinary_words_are_saved(cli, write):
    env = {"SORT_KEY": "transcript"}
    cli("run", write("job.py", CONFIG), "pad_token=<p>", "path=transcript", "--dir=run", env=env)
    assert "got  <p>  transcript" in cli("resume", "run", env=env).stdout


@pytest.mark.parametrize("flag", [[f"--api-key={KEY}"], ["--api-key", KEY]])
def test_a_scripts_secret_flag_must_be_given_again(cli, python, write, leaks, flag):
    assert python(write("own.py", SCRIPT), *flag).returncode == 0
    refused = cli("resume", "run")
    assert refused.returncode == 2
    assert refused.stderr.endswith(" -- --api-key=VALUE\n")
    assert f"got {KEY} 0.5" in cli("resume", "run", "lr=0.5", "--", f"--api-key={KEY}").stdout
    assert leaks() == []


def test_the_hint_for_a_joined_flag_works_and_the_mask_does_not(cli, python, write):
    python(write("own.py", SCRIPT), f"-k{KEY}")
    assert cli("resume", "run", "--", "-k<hidden>").stderr.endswith(" -- -kVALUE\n")
    assert f"got {KEY}" in cli("resume", "run", "--", f"-k{KEY}").stdout


def test_a_resume_says_that_the_variable_of_a_secret_is_no_longer_set(cli, write, leaks):
    write("job.py", CONFIG)
    job = write("job.yaml", "class: job.train\napi_key: ${oc.env:JOB_API_KEY,anonymous-user-1}")
    cli("run", job, "--dir", "run", env={"JOB_API_KEY": KEY})
    assert "JOB_API_KEY" not in cli("resume", "run", env={"JOB_API_KEY": KEY}).stderr
    assert "JOB_API_KEY, which is not set now" in cli("resume", "run").stderr
    assert leaks() == []


PARSER = """
import argparse, os, sys
print(sys.argv)
if not os.path.exists("go"):
    raise ValueError(sys.argv)
parser = argparse.ArgumentParser()
parser.add_argument("-m", "--model")
{declaration}
print("got", *vars(parser.parse_args()).values())
"""


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ("parser.add_argument('-p', '--password')", ["-p", KEY]),
        ("parser.add_argument('-p', '--password')", [f"-p{KEY}"]),
        ("parser.add_argument('--password')", ["--pa", KEY]),
        ("parser.add_argument('--login', type=str, dest='password')", [f"--login={KEY}"]),
        ("parser.add_argument('password')", [KEY]),
        ("parser.add_argument(*'-p --password'.split())", ["-p", KEY]),
    ],
)
def test_a_secret_that_only_the_parser_names_is_never_on_disk(
    cli, write, leaks, tmp_path, declaration, words
):
    write("options.py", PARSER.format(declaration=declaration))
    command = ["run", "--dir=run", "--resume", "--", "python", write("train.py", "import options")]
    assert cli(*command, "-m", "resnet50", *words).returncode == 1
    assert leaks() == []
    if "'-p'" in declaration or "'--pass" in declaration:
        return  # The parser has nothing to add to what the source has told.
    write("go", "")
    assert f"got resnet50 {KEY}" in cli(*command, "-m", "resnet50", *words).stdout
    assert leaks() == []
    assert "resnet50" in json.loads((tmp_path / "run/run.json").read_text())["observed"]["words"]


def test_a_run_that_died_before_its_parser_asks_only_for_the_secret(cli, write, tmp_path):
    write("train.py", PARSER.format(declaration="parser.add_argument('-p', '--password')"))
    cli("run", "--dir=run", "--", "python", "train.py", "-m", "resnet50", "-p", "xyz")
    assert "xyz" not in (tmp_path / "run/run.json").read_text()
    assert cli("resume", "run").stderr.endswith(": -- -p=VALUE\n")
    assert "same failure" in cli("replay", "run", "--", "-p=xyz").stdout
    write("go", "")
    assert "got resnet50 xyz" in cli("resume", "run", "--", "-p=xyz").stdout


def test_a_shell_scripts_own_short_flag_stays_hidden(cli, write, leaks, tmp_path):
    write("train.py", "import numpy\n" + PARSER.format(declaration="").replace("not os.", "os."))
    write("go.sh", "python train.py --model $4")
    assert cli("run", "--dir=run", "--", "sh", "go.sh", "-p", KEY, "-m", "vit").returncode == 0
    words = json.loads((tmp_path / "run/run.json").read_text())["observed"]["words"]
    assert (words[2:], leaks()) == (["-p", "<hidden>", "-m", "vit"], [])
