"""The first logged value that was not finite, as each rank noted it."""

import json
from dataclasses import dataclass
from pathlib import Path

from toolkit._files import write_atomically
from toolkit._run_record import read_json
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._positions import LoaderPosition, RankPosition


@dataclass(frozen=True)
class NanNote:
    """`value` is spelt as in `metrics.jsonl`."""

    rank: int
    step: int
    metric: str
    value: str
    time: float
    position: RankPosition

    def __str__(self) -> str:
        batch = f", in {self.position.batch}" if self.position.batch else ""
        return f"{self.metric} is {self.value} at step {self.step}{batch}"


def save_nan_note(folder: RunFolder, note: NanNote) -> None:
    folder.nan_notes.mkdir(parents=True, exist_ok=True)
    # The step is in the name, so that the first of many ranks' notes is found without reading.
    path = folder.nan_notes / f"{note.step}_{note.rank}.json"
    write_atomically(path, json.dumps({**vars(note), "position": note.position.loaders}))


def first_nan(folder: RunFolder) -> NanNote | None:
    path = min(folder.nan_notes.glob("*_*.json"), key=_step_and_rank, default=None)
    if path is None:
        return None
    fields = read_json(path)
    loaders = [LoaderPosition.from_json(loader) for loader in fields.pop("position")]
    return NanNote(**fields, position=RankPosition(loaders, step=fields["step"]))


def forget_nan_after(folder: RunFolder, moment: float) -> None:
    """Drop the notes of steps that a resume from a checkpoint of that moment runs again."""
    for path in folder.nan_notes.glob("*_*.json"):
        if read_json(path)["time"] > moment:
            path.unlink()


def _step_and_rank(path: Path) -> tuple[int, ...]:
    return tuple(map(int, path.stem.split("_")))
