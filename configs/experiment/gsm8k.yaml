# @package _global_
defaults:
  - override /datamodule: lm

required_data: the GSM8K folder, with train.jsonl and test.jsonl
score_before: true

datamodule:
  val_fraction: 0.02

model:
  weights: distilbert/distilgpt2
  lr: 0.0002
  warmup_steps: 10
  decay_epochs: 1
  max_new_tokens: 256

trainer:
  max_epochs: ${model.decay_epochs}
  gradient_clip_val: 1.0
