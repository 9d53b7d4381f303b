# @package _global_
defaults:
  - override /datamodule: rnn

required_data: the folder with JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts

datamodule:
  batch_size: 16

model:
  label_smoothing: 0.1
  decay_epochs: 40

trainer:
  max_epochs: ${model.decay_epochs}
