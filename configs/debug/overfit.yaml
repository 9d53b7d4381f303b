# @package _global_
# The same three batches again and again: the training loss should fall towards 0.
defaults:
  - default

trainer:
  max_epochs: 20
  overfit_batches: 3
  detect_anomaly: false
