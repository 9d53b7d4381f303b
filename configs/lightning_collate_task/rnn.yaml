# @package _global_
defaults:
  - override /model: rnn

trainer:
  max_epochs: 8
