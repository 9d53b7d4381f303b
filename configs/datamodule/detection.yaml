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
store_size: null  # keep decoded images in the cache, their short side at most this
normalize_on_device: false
train_transforms: []  # like [{_target_: torchvision.transforms.v2.RandomHorizontalFlip}]
multi_scale: null  # whether those choose the scale; by default, if one is a random resize
masks: false  # read each object's mask
keypoints: false
keypoint_flip: null  # each keypoint's counterpart in a mirror; by default as the data says

padded: false  # one padded batch, for DETR-style models; the keys below need it
min_size: null  # the short side to resize to, or a list to draw from in training
max_size: null
mean: null  # by default ImageNet's
std: null
boxes_relative_to: null  # batch, as transformers' processors and by default, or image
