defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: mixup
  - _self_

_target_: lightning_collate.MixUpDataModule

image_column: null  # of a table that lists or holds the images
label_column: null
multi_label: false  # true, or the separator between a cell's labels
delimiter: null
header: null
torchvision_dataset: null  # read where path is null, as in CIFAR10
torchvision_arguments: {}
skip_corrupt: false
normalize_on_device: false
store_size: null  # keep decoded images in the cache, their short side at most this
reduced_decoding: true
train_transforms: []  # like [{_target_: torchvision.transforms.v2.RandomHorizontalFlip}]
eval_transforms: []
image_size: null  # null follows the transforms, else the model's weights, else the data
eval_crop: null  # the share of a side that the centre crop keeps; false squashes
mean: null  # null takes the weights', else the training split's
std: null

alpha: 0.25
cutmix_alpha: 0.0
cutmix_prob: 0.5
prob: 1.0
per_sample: false
off_epoch: null
soft_labels: false
label_smoothing: 0.0
