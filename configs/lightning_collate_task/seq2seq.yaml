# @package _global_
defaults:
  - override /model: seq2seq

trainer:
  max_epochs: 5
