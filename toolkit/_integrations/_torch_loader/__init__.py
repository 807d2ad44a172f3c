"""A PyTorch `DataLoader` as a loader of a run."""

from toolkit._integrations._torch_loader._attached import AttachedLoader, attach, why_not_attachable

__all__ = ["AttachedLoader", "attach", "why_not_attachable"]
