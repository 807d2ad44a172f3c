"""Where a config that is only data finds the code that it names."""

import json
from collections.abc import Sequence
from pathlib import Path

from toolkit._errors import ToolkitValueError
from toolkit.params._files._modules import import_beside

RUN_RECORD = "run.json"


class Code:
    """Imports nothing until `load` is called.

    Attributes:
        folders: Those of the typed files, in which their modules are looked for.
        runs: Folders of runs, each of which takes its code from the config that it ran.
        gone: The configs of those runs that no longer exist.
    """

    def __init__(self, runs: Sequence[Path] = ()) -> None:
        self.folders: list[str] = []
        self.runs = list(runs)
        self.gone: list[Path] = []
        self._followed: set[Path] = set()

    def load(self, modules: Sequence[str] = ()) -> None:
        self._follow_runs(self._followed)
        import_beside(self.folders, modules)

    def _follow_runs(self, followed: set[Path]) -> None:
        from toolkit.params._files._sources import TYPED_SUFFIXES, Source
        from toolkit.params._formats._documents._compose import Composition

        for config in filter(None, [_config_of(run) for run in self.runs if run not in followed]):
            if not config.is_file():  # Its targets may all be importable without it.
                self.gone.append(config)
            elif (source := Source(config)).suffix in TYPED_SUFFIXES:
                composition = Composition(source)
                # The file may by now inherit from the very run that it made.
                composition.code._follow_runs(followed | set(self.runs))
                import_beside(composition.code.folders, composition.imports)
            elif source.suffix == ".py":
                source.import_code()
        followed.update(self.runs)


def _config_of(run: Path) -> Path | None:
    record = run / RUN_RECORD
    try:
        config = json.loads(record.read_bytes()).get("config")
        return Path(config) if config else None
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ToolkitValueError(f"Cannot read {record}, which names the code: {error}") from None
