"""The layout of a run's folder, and `run.json`."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from toolkit._errors import ToolkitFileNotFoundError, ToolkitValueError
from toolkit._files import write_atomically

# Covers every file in the folder that has no version of its own.
FORMAT_VERSION = 1

Status = Literal["running", "done", "crashed", "interrupted", "died"]


class RunFolder:
    """Where each thing is. docs/runs.md describes the files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, because the user's code may change the working folder.
        self.path = Path(os.path.abspath(path))
        self.record = self.path / "run.json"
        self.params = (self.path / "params.txt", self.path / "params.pb")
        self.config_copy = self.path / "config"
        self.git_diff = self.path / "git.diff"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.crashes = self.path / "crashes"
        self.earlier = self.path / "earlier"
        self.state = self.path / ".state"
        self.lock = self.state / "lock"
        self.drafts = self.state / "drafts"
        self.positions = self.state / "positions"
        self.random = self.state / "random"
        self.reserve = self.state / "reserve"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if not folder.holds_run():
            found = "it has no run.json" if folder.path.exists() else "it does not exist"
            raise ToolkitFileNotFoundError(
                f"{os.fspath(path)!r} is not a run's folder: {found}. `toolkit runs` lists runs."
            )
        return folder

    def __str__(self) -> str:
        """The shortest spelling, for messages and for commands to paste."""
        here = Path.cwd()
        inside = self.path.is_relative_to(here) and self.path != here
        shown = str(self.path.relative_to(here) if inside else self.path)
        return f"./{shown}" if shown.startswith("-") else shown

    def holds_run(self) -> bool:
        return self.record.is_file()

    def locate(self, recorded: str) -> Path | None:
        """Find a path that the run recorded, also if it has since moved together with the run."""
        first_home = self.read().get("dir", self.path)
        moved = os.path.normpath(self.path / os.path.relpath(recorded, first_home))
        return next((Path(path) for path in (recorded, moved) if os.path.exists(path)), None)

    def output(self, rank: int) -> Path:
        return self.path / ("output.log" if rank == 0 else f"output.rank{rank}.log")

    def crash(self, rank: int, world_size: int, suffix: str) -> Path:
        if world_size == 1:
            return self.path / f"crash{suffix}"
        return self.crashes / f"rank{rank}{suffix}"

    def crash_files(self) -> list[Path]:
        paths = (self.crash(0, 1, ".txt"), self.crash(0, 1, ".json"), self.crashes)
        return [path for path in paths if path.exists()]

    def read(self) -> dict[str, Any]:
        record = read_json(self.record)
        version = record.get("version")
        if not isinstance(version, int) or "attempts" not in record:
            raise ToolkitValueError(f"{self.record} was not written by the toolkit.")
        if version > FORMAT_VERSION:
            raise ToolkitValueError(
                f"{self.record} has format version {version}, and this toolkit reads up to "
                f"{FORMAT_VERSION}. Upgrade the toolkit."
            )
        return record

    def write(self, record: dict[str, Any]) -> None:
        write_atomically(self.record, json.dumps(record, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of the folder's JSON objects."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ToolkitValueError(f"{path} is damaged: {error}") from None
    if not isinstance(data, dict):
        raise ToolkitValueError(f"{path} is damaged: expected a JSON object.")
    return data


def find_runs(root: Path, depth: int = 4) -> list[RunFolder]:
    """Return the runs at or under `root`."""
    folder = RunFolder(root)
    if folder.holds_run():
        return [folder]
    children = sorted(root.glob("[!.]*/")) if depth else []
    return [run for child in children for run in find_runs(child, depth - 1)]
