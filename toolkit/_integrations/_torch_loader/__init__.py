"""A PyTorch `DataLoader` as a loader of a run."""

from toolkit._integrations._torch_loader._attached import AttachedLoader, attach, why_not_attachable
from toolkit._integrations._torch_loader._handle import NO_MORE

__all__ = ["NO_MORE", "AttachedLoader", "attach", "why_not_attachable"]
