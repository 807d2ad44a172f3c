"""A crash as plain data."""

import json
from dataclasses import asdict, dataclass

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str
    variables: dict[str, str]


@dataclass(frozen=True)
class Report:
    """An exception with its frames and context. It holds text only, so it keeps nothing alive."""

    type: str
    message: str
    notes: list[str]
    frames: list[Frame]
    facts: dict[str, str]

    def text(self, color: bool = False) -> str:
        lines = ["Traceback (most recent call last):"]
        for frame in self.frames:
            lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
            lines.append(f"    {frame.source}")
            lines += [f"      {name} = {value}" for name, value in frame.variables.items()]
        lines += [f"{name}: {value}" for name, value in self.facts.items()]
        return "\n".join([*lines, f"{self.type}: {self.message}", *self.notes, ""])

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Report":
        data = json.loads(text)
        frames = [Frame(**frame) for frame in data["frames"]]
        return cls(data["type"], data["message"], data["notes"], frames, data["facts"])
