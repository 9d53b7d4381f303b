# @package _global_
defaults:
  - override /model: lm

trainer:
  max_epochs: 3
