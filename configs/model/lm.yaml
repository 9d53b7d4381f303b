_target_: lightning_collate.LanguageModel
weights: null  # a hub name or a folder, such as distilbert/distilgpt2; null starts from scratch
hidden_size: 128  # this and the next two shape the model from scratch
layers: 2
heads: 4
gradient_checkpointing: false
dtype: float32  # or bfloat16, float16
attn_implementation: null  # such as flash_attention_2; null is ragged attention, where it suffices
max_new_tokens: null
lr: null  # null is 5e-5 with weights, and 2e-3 without
weight_decay: 0.01
warmup_steps: 50
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
