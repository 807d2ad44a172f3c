"""The fine-tuning example through a week of mishaps: two ranks, a tiny model, its data on S3."""

import json
import math
import random
import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WORDS = ["<end>", "poison", *(f"w{number}" for number in range(30))]
POISONED = 71  # Late in the first epoch.
SMALL = ["model=tiny", "length=32", "accumulate=2", "steps=16", "save_every=3"]
# The example as it is. The environment makes rank 1 get SIGTERM in its second step.
WEEK = """
import os, signal
import torch
from finetune import config
from toolkit import runs

def mishap(module, inputs):
    if os.getenv("RANK") == "1" and runs.current().step == 1 and os.environ.pop("PREEMPT", None):
        os.kill(os.getpid(), signal.SIGTERM)

torch.nn.modules.module.register_module_forward_pre_hook(mishap)
"""
OFFLINE = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(autouse=True)
def project(repo, tmp_path, write, monkeypatch):
    import tokenizers

    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in ("finetune.py", "finetune_trainer.py"):
        shutil.copy(repo / "configs" / name, tmp_path)
    write("week.py", WEEK)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "tiny")
    torch.manual_seed(0)
    shape = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 1}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **ids))
    model.transformer.wte.weight.data[WORDS.index("poison")] = 3e38
    model.save_pretrained(tmp_path / "tiny")


def corpus(size, poisoned=None):
    rng = random.Random(0)
    rows = [
        {
            "prompt": " ".join(rng.choices(WORDS[2:], k=2)),
            "completion": " ".join(rng.choices(WORDS[2:], k=rng.randint(3, 7))),
        }
        for _ in range(size)
    ]
    if poisoned is not None:
        rows[poisoned]["prompt"] = "w1 poison"
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def report(cli):
    return lambda run: json.loads(cli("report", run, "--json").stdout)


@pytest.fixture
def losses(tmp_path):
    def losses(run):
        rows = map(json.loads, (tmp_path / run / "metrics.jsonl").read_text().splitlines())
        return {row["step"]: float(row["loss"]) for row in rows if "loss" in row}

    return losses


@pytest.mark.timeout(1200)
def test_a_preempted_run_meets_an_outage_and_a_nan_and_goes_on(
    s3, torchrun, cli, report, losses, tmp_path
):
    data = s3.put("train.jsonl", corpus(240, POISONED))
    (tmp_path / "dev.jsonl").write_bytes(corpus(4))
    job = ["run", "week.py", *SMALL, f"data={data}", "dev_data=dev.jsonl", "--dir", "run"]
    preempted = torchrun("-m", "toolkit", *job, PREEMPT="1")
    assert report("run")["status"] == "stopped", preempted.stderr
    stopped_at = max(losses("run"))

    with s3.away(requests=2):
        resumed = cli("resume", "run")
    assert f"at step {stopped_at}" in resumed.stdout, resumed.stderr
    assert s3.requests("DROPPED")
    assert "loss is NaN" in resumed.stderr

    found = cli("replay", "run", "--isolate", timeout=800).stdout
    assert found.splitlines()[-1] == f"train.jsonl:{POISONED}"
    assert "transformer.h.0.ln_1" in found
    assert "made from prompt: string[] 'w1 poison'" in found
    assert f"train.jsonl, line {POISONED + 1}" in found
    assert cli("resume", "run", "--skip", f"train.jsonl:{POISONED}").returncode == 0
    assert list(losses("run")) == list(range(1, 17))
    assert all(map(math.isfinite, losses("run").values()))
    assert "dev_loss" in (tmp_path / "run/metrics.jsonl").read_text()


def test_the_same_job_trains_under_the_trainer(cli, tmp_path, losses):
    (tmp_path / "train.jsonl").write_bytes(corpus(60))
    files = ["data=train.jsonl", "dev_data=train.jsonl"]
    done = cli("run", "finetune_trainer.py", *SMALL, "steps=4", *files, "--dir", "run")
    assert done.returncode == 0, done.stderr
    assert list(losses("run")) == [1, 2, 3, 4]
    assert "eval_loss" in (tmp_path / "run/metrics.jsonl").read_text()
