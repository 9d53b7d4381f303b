defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: lm
  - _self_

_target_: lightning_collate.LanguageModelDataModule

tokenizer: ${oc.select:model.weights,null}  # a hub name or a folder; null trains one
max_vocab_size: 8000  # of a tokenizer that we train
row_length: 512  # samples share rows of this length, and batch_size counts rows; null pads
max_length: null  # a longer sample is split; null is 2048, or what the model takes if less
pad_multiple: 1
pad_widths: null

chat_template: null  # in place of the tokenizer's: plain, or a Jinja file
as_chat: false  # write prompts and completions with the chat template
separator: null  # between a prompt and its completion; null is a line end, where they have no space
documents: file  # in a text file, one document is the file, a paragraph or a line
text_column: null
prompt_column: null
completion_column: null
messages_column: null
preferred: null
adapt_data: null
delimiter: null
header: null

streaming: false  # train on JSON Lines or Parquet shards where they lie
head_rows: 10000  # of a stream: read first, to train a tokenizer on and to hold out from
