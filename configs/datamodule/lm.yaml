defaults:
  - task
  # Chooses this task's model in our own app. In any other app it is not found, and does nothing.
  - optional /lightning_collate_task@_global_: lm
  - _self_

_target_: lightning_collate.LanguageModelDataModule

tokenizer: ${oc.select:model.weights,null}
max_vocab_size: 8000
row_length: 512
max_length: null
pad_multiple: 1
pad_widths: null

chat_template: null
as_chat: false
separator: null
documents: file
text_column: null
prompt_column: null
completion_column: null
messages_column: null
preferred: null
adapt_data: null
delimiter: null
header: null

streaming: false
head_rows: 10000
