defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: seq2seq
  - _self_

_target_: lightning_collate.Seq2SeqDataModule

pad_multiple: 1
pad_widths: null
token_mean: null  # weigh batches by their target tokens; null is on

source: null  # a column, or the suffix of a parallel file
target: null
delimiter: null
header: null
tokenizer: bpe  # chars, words, bpe, a tokenizer.json or a hub name
max_vocab_size: 8000
min_frequency: 1
lowercase: false
max_length: null

streaming: false  # train on JSON Lines or Parquet shards where they lie
head_rows: 10000  # of a stream: read first, to train a tokenizer on and to hold out from
