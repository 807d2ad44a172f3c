"""Resuming or replaying a run whose loop is in the user's own script.

Such a script is started again, and its `runs.start` finds in the environment what to do.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from toolkit import params
from toolkit._errors import ToolkitValueError
from toolkit.params._api import list_settings, unsaved_keys
from toolkit.runs._store._folder import RunFolder

_VARIABLE = "TOOLKIT_HANDOVER"


@dataclass(frozen=True)
class Trial:
    """One replay.

    Attributes:
        last: How many batches the crashed loader gives.
        rows: By loader, the rows to which its batch of the crash is narrowed.
        catch_up: Whether the other loaders give all their batches since the checkpoint.
    """

    rank: int
    last: int = 1
    pdb: bool = False
    rows: dict[str, list[int]] = field(default_factory=dict)
    catch_up: bool = False
    result_file: str = ""


@dataclass(frozen=True)
class Handover:
    folder: str
    overrides: list[str] = field(default_factory=list)
    trial: Trial | None = None

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


def receive() -> Handover | None:
    """Return what the parent process asked for. Our own children will not see it."""
    text = os.environ.pop(_VARIABLE, None)
    if text is None:
        return None
    fields: dict[str, Any] = json.loads(text)
    return Handover(**{**fields, "trial": fields["trial"] and Trial(**fields["trial"])})


def take(tree: params.Params) -> Handover | None:
    """Receive a handover, if there is one, and bring the script's `tree` up to the run's values."""
    handover = receive()
    if handover is None:
        return None
    folder = RunFolder(handover.folder)
    saved = params.load(folder.path)
    tree.Override(*(item for attempt in folder.read()["attempts"] for item in attempt["overrides"]))
    now = {setting.key: setting.text for setting in list_settings(tree)}
    changed = [
        f"{setting.key} is {now.get(setting.key, 'gone')}, and was {setting.text}"
        for setting in list_settings(saved)
        if now.get(setting.key) != setting.text and setting.key not in unsaved_keys(saved)
    ]
    if changed:
        raise ToolkitValueError(
            f"The script no longer makes the config of the run {folder}: {'; '.join(changed)}. "
            f"The script as it was is in {folder.config_copy}."
        )
    tree.Override(*handover.overrides)
    return handover
