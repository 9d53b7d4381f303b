defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: mixup
  - _self_

_target_: lightning_collate.MixUpDataModule

image_column: null
label_column: null
multi_label: false
delimiter: null
header: null
torchvision_dataset: null
torchvision_arguments: {}
skip_corrupt: false
normalize_on_device: false
store_size: null
reduced_decoding: true
train_transforms: []
eval_transforms: []
image_size: null
eval_crop: null
mean: null
std: null

mix: true
alpha: 0.25
cutmix_alpha: 0.0
cutmix_prob: 0.5
prob: 1.0
per_sample: false
off_epoch: null
soft_labels: false
label_smoothing: 0.0
