# @package _global_
defaults:
  - override /datamodule: seq2seq

datamodule:
  path: https://download.pytorch.org/tutorial/data.zip
  member: [data/eng-fra.txt, .]
  val_fraction: 0.01
  test_fraction: 0.02
  max_vocab_size: 4000
  batch_size: 85  # about 2,000 real tokens

model:
  hidden_size: 160
  dropout: 0.0
  lr: 0.003
  weight_decay: 0.05
  warmup_steps: 200
  decay_epochs: 3

trainer:
  max_epochs: ${model.decay_epochs}
