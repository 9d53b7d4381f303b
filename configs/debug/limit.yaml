# @package _global_
# A few batches of each split.
defaults:
  - default

trainer:
  max_epochs: 3
  limit_train_batches: 5
  limit_val_batches: 2
  limit_test_batches: 2
