defaults:
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: detection
  - _self_

_target_: lightning_collate.DetectionDataModule

path: null  # a file, folder, archive or URL; null for a generated sample
val_path: null
test_path: null
member: null  # a path inside the archive
checksum: null
format: null
encoding: utf-8
cache_dir: null
val_fraction: null  # held out where the data has no such split; null is 0.1
test_fraction: null
split_seed: 0

batch_size: null  # null is 4
group: true
randomness: 0.5
largest_first: false
balance_classes: false
steps_per_epoch: null
seed: null  # null follows seed_everything
num_workers: 0
pin_memory: null
multiprocessing_context: null

skip_corrupt: false
normalize_on_device: false
train_transforms: []  # like [{_target_: torchvision.transforms.v2.RandomHorizontalFlip}]
