# @package _global_
defaults:
  - override /datamodule: mixup

datamodule:
  torchvision_dataset: FashionMNIST
  alpha: 0.2
  train_transforms:
    - {_target_: torchvision.transforms.v2.RandomCrop, size: 28, padding: 1}
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip

model:
  lr: 0.004
  weight_decay: 0.1
  warmup_steps: 80
  decay_epochs: 16

trainer:
  max_epochs: ${model.decay_epochs}
