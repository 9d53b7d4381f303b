# @package _global_
defaults:
  - override /datamodule: detection

required_data: the BCCD folder, in Pascal VOC layout

datamodule:
  batch_size: 2
  train_transforms:
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.RandomVerticalFlip

model:
  decay_epochs: 12

trainer:
  max_epochs: ${model.decay_epochs}
