defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: rnn
  - _self_

_target_: lightning_collate.RNNDataModule

text_column: null
label_column: null
label_separator: null
multi_label: false
class_names: null
delimiter: null
header: null
tokenizer: words
max_vocab_size: 30000
min_frequency: 1
lowercase: false
max_length: null

streaming: false
head_rows: 10000
