"""Programs with a Hugging Face or Lightning Trainer, under `toolkit run --`."""

import gzip
import json
import re
import sys
from pathlib import Path

import pytest

STORED_PASS = Path(__file__).parents[1] / "samples/pass-v1.json.gz"
OBSERVE = "run", "--dir", "r", "--", sys.executable, "train.py"

MODEL = """
import os, torch

class Mixin:
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))

    def loss(self, x):
        loss = self.layers(x).square().mean()
        print("loss", loss.item())
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == int(os.getenv("FAIL_AT", 0)):
            raise ValueError(f"failing on {(x[:, 0] * 16).int().tolist()}")
        return loss

torch.manual_seed(0)
data = [{"x": torch.tensor([n / 16, 1, -1])} for n in range(16)]

def collate(rows):
    return {"x": torch.stack([row["x"] for row in rows]) + torch.rand(3) * torch.arange(3)}
"""
TRAINERS = {
    "transformers": """
import transformers

class Model(Mixin, torch.nn.Module):
    def forward(self, x):
        return {"loss": self.loss(x)}

options = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=3,
    save_steps=5, report_to=[], disable_tqdm=True, use_cpu=True, learning_rate=0.1,
    dataloader_num_workers=WORKERS,
)
transformers.Trainer(Model(), options, collate, data).train()
""",
    "lightning": """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(Mixin, lightning.LightningModule):
    def training_step(self, batch, _):
        return self.loss(batch["x"])

    def validation_step(self, batch, _):
        torch.rand(())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

trainer = lightning.Trainer(
    max_steps=12, accelerator="cpu", logger=False, enable_progress_bar=False,
    accumulate_grad_batches=2,
    callbacks=[ModelCheckpoint(every_n_train_steps=5 * WORKERS or None)],
)
options = {"collate_fn": collate, "generator": torch.Generator() if WORKERS else None}
loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=WORKERS, **options)
trainer.fit(Model(), loader, torch.utils.data.DataLoader(data, 8))
""",
}


@pytest.mark.parametrize(
    ("library", "workers", "saved_at"),
    [("transformers", 0, 5), ("transformers", 1, 5), ("lightning", 0, 4), ("lightning", 1, 5)],
)
def test_a_trainer_resumes_exactly(
    library, workers, saved_at, python, cli, write, metrics, tmp_path
):
    pytest.importorskip(library)
    write("train.py", f"WORKERS = {workers}{MODEL}{TRAINERS[library]}")
    (tmp_path / "alone").mkdir()
    alone = re.findall(r"(?m)^loss .*", python("../train.py", cwd=tmp_path / "alone").stdout)
    failed = cli(*OBSERVE, env={"FAIL_AT": "15", "TOOLKIT_SNAPSHOT_SECONDS": "0"})
    assert re.findall(r"(?m)^loss .*", failed.stdout) == alone[:15]
    first, second = json.loads(re.search(r"ValueError: failing on (.*)", failed.stderr)[1])
    key = "tags_in_use" if library == "transformers" else "tags"
    assert f"{key} = ['seq-{first}', 'seq-{second}']" in failed.stderr
    if (library, workers) == ("lightning", 1):  # What an earlier version has stored.
        note = tmp_path / "r/checkpoints/trainer/loader#1.rank0.json"
        assert note.exists()
        note.write_bytes(gzip.decompress(STORED_PASS.read_bytes()))
    resumed = cli("resume", "r")
    assert f"at step {saved_at}, from the Trainer's checkpoint" in resumed.stderr
    assert resumed.returncode == 0, resumed.stderr
    assert re.findall(r"(?m)^loss .*", resumed.stdout) == alone[2 * saved_at :]
    assert [row["step"] for row in metrics("r")] == [*range(1, 13)]
