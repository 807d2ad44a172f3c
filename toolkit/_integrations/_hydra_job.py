"""The command that runs one job of a Hydra multirun by itself."""

import sys

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

_FLAGS_WITH_VALUES = {"--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"}


def job_command() -> list[str] | None:
    """Return None unless this process is in a multirun, whose own command would start all jobs."""
    if not HydraConfig.initialized() or HydraConfig.get().mode != RunMode.MULTIRUN:
        return None
    arguments = sys.argv[1:]
    flags = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if before in _FLAGS_WITH_VALUES or word.partition("=")[0] in _FLAGS_WITH_VALUES
    ]
    python = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    return [sys.executable, *python, *flags, *HydraConfig.get().overrides.task, "hydra.mode=RUN"]
