# @package _global_
defaults:
  - override /datamodule: rnn

datamodule:
  path: https://download.pytorch.org/tutorial/data.zip
  member: [data/names, .]
  tokenizer: chars

model:
  hidden_size: 160
  dropout: 0.25
  weight_decay: 0.1
  decay_epochs: 12

trainer:
  max_epochs: ${model.decay_epochs}
