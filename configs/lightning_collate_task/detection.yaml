# @package _global_
defaults:
  - override /model: detection

trainer:
  max_epochs: 10
