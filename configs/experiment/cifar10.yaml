# @package _global_
defaults:
  - override /datamodule: mixup

datamodule:
  torchvision_dataset: CIFAR10
  batch_size: 128
  train_transforms:
    - {_target_: torchvision.transforms.v2.RandomCrop, size: 32, padding: 4}
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip

model:
  width: 64
  lr: 0.004
  weight_decay: 0.1
  warmup_steps: 300
  decay_epochs: 30

trainer:
  max_epochs: ${model.decay_epochs}
