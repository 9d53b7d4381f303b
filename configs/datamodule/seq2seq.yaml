defaults:
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: seq2seq
  - _self_

_target_: lightning_collate.Seq2SeqDataModule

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

batch_size: null  # null is 64, unless max_tokens is set
max_tokens: null
oversized: alone
pad_multiple: 1
pad_widths: null
group: true
randomness: 0.5
largest_first: false
seed: null  # null follows seed_everything
num_workers: 0
pin_memory: null
multiprocessing_context: null

source: null  # a column, or the suffix of a parallel file
target: null
delimiter: null
header: null
tokenizer: bpe  # chars, words, bpe, a tokenizer.json or a hub name
max_vocab_size: 8000
min_frequency: 1
lowercase: false
max_length: null
