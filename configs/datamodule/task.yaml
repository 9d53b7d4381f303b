# The keys of every TaskDataModule. A task's config extends this one, and sets the target.
# `--help` describes each key, from the class's docstring.
_target_: ???

path: null
val_path: null
test_path: null
member: null
checksum: null
format: null
encoding: utf-8
cache_dir: null
val_fraction: null
test_fraction: null
split_seed: 0
sheet: null
split_column: null
group_column: null
keep_together: null
shared_inputs: null
label_spelling: null
count_tags: null
folds: null
fold: null
id_column: null
data_checks: stop

batch_size: null
global_batch_size: null
max_tokens: null
cost: padded
row_length: null
oversized: alone
group: null
randomness: 0.5
drop_last: false
largest_first: false
balance_classes: false
steps_per_epoch: null
window: null
seed: null
num_workers: 0
pin_memory: null
multiprocessing_context: null
