"""`steps.jsonl`: which batch was the latest at each logged step."""

import json

from toolkit.datasets._api import BatchAddress
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._metrics import LineFile
from toolkit.runs._store._positions import LoaderPosition, address_from_json


def note_step(file: LineFile, step: int, position: LoaderPosition) -> None:
    file.append([step, position.loader, position.address])


def batch_at(folder: RunFolder, step: int) -> tuple[str, BatchAddress] | None:
    """Return the loader and its batch. A resume repeats steps, so the last such line counts."""
    if not folder.steps.exists():
        return None
    start, found = b"[%d," % step, None
    with folder.steps.open("rb") as lines:
        for line in lines:
            if line.startswith(start) and line.endswith(b"]]]\n"):
                found = line
    if found is None:
        return None
    _, loader, address = json.loads(found)
    return loader, address_from_json(address)
