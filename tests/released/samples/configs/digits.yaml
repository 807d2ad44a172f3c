# The experiment of digits.py, as YAML:  toolkit run configs/digits.yaml
from: digits_base.yaml
optimizer:
  class: torch.optim.AdamW
  _partial_: true
  lr: 1e-2
loader:
  batch_size: 32
