defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: detection
  - _self_

_target_: lightning_collate.DetectionDataModule

skip_corrupt: false
normalize_on_device: false
train_transforms: []  # like [{_target_: torchvision.transforms.v2.RandomHorizontalFlip}]
