"""Ending on the scheduler's request, at a step that a resume can go on from."""
