# The keys of every TaskDataModule. A task's config extends this one, and sets the target.
_target_: ???

path: null  # a file, folder, archive, URL, glob, list or mixture; null for a generated sample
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
sheet: null
split_column: null
group_column: null
keep_together: null
shared_inputs: null
label_spelling: null
count_tags: null
folds: null  # cross-validation; null is 5 if fold is set
fold: null  # the validation fold, from 0
id_column: null  # of mode=predict's input; its answers keep it
data_checks: stop  # warn goes on with data whose scores would mean nothing

batch_size: null  # null is the task's own, unless max_tokens is set
global_batch_size: null  # the samples of an optimiser step, on any number of devices
max_tokens: null
cost: padded  # or summed, for chained and packed fields
row_length: null  # let samples share rows of this length; batch_size then counts rows
oversized: alone
group: null  # null gives random training batches, unless max_tokens or row_length is set
randomness: 0.5
largest_first: false
balance_classes: false
steps_per_epoch: null
window: null
seed: null  # null follows seed_everything
num_workers: 0
pin_memory: null
multiprocessing_context: null
