defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: detection
  - _self_

_target_: lightning_collate.DetectionDataModule

box_format: null
image_column: null
label_column: null
skip_corrupt: false
store_size: null
normalize_on_device: false
train_transforms: []
multi_scale: null
masks: false
keypoints: false
keypoint_flip: null

padded: false
min_size: null
max_size: null
mean: null
std: null
boxes_relative_to: null
