# @package _global_
defaults:
  - override /model: mixup

trainer:
  max_epochs: 10
