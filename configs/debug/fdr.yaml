# @package _global_
# One batch of each split.
defaults:
  - default

trainer:
  fast_dev_run: true
