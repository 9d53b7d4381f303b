defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: seq2seq
  - _self_

_target_: lightning_collate.Seq2SeqDataModule

pad_multiple: 1
pad_widths: null
token_mean: null

source: null
target: null
delimiter: null
header: null
tokenizer: bpe
max_vocab_size: 8000
min_frequency: 1
lowercase: false
max_length: null

streaming: false
head_rows: 10000
