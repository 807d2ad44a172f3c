"""The objects of `run.watch`: restored on a resume, and saved at checkpoints and at a failure."""
