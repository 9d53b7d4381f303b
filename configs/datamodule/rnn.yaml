defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: rnn
  - _self_

_target_: lightning_collate.RNNDataModule

text_column: null
label_column: null
label_separator: null
multi_label: false  # true, or the separator between a cell's labels
class_names: null  # a list, for classes that the data or a stream's head may lack
delimiter: null
header: null
tokenizer: words  # chars, words, bpe, a tokenizer.json or a hub name
max_vocab_size: 30000
min_frequency: 1
lowercase: false
max_length: null

streaming: false  # train on JSON Lines or Parquet shards where they lie
head_rows: 10000  # of a stream: read first, to train a tokenizer on and to hold out from
