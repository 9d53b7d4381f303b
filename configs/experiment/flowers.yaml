# @package _global_
# A linear probe on a pretrained network, in a sweep over five folds.
defaults:
  - override /datamodule: mixup

required_data: the flower_photos folder, with a folder a class

datamodule:
  folds: 5
  fold: 0
  test_fraction: 0  # each image is scored once, in its fold
  batch_size: 16
  alpha: 0.0
  train_transforms:
    - {_target_: torchvision.transforms.v2.RandomResizedCrop, size: 224, scale: [0.4, 1.0]}
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip

model:
  architecture: timm/resnet18.a1_in1k
  freeze_backbone: true
  lr: 0.02
  warmup_steps: 3
  decay_epochs: 6

trainer:
  max_epochs: ${model.decay_epochs}
  check_val_every_n_epoch: ${trainer.max_epochs}  # so no fold picks the epoch that it scores

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      datamodule.fold: 0,1,2,3,4
