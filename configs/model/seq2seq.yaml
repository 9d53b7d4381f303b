_target_: lightning_collate.Translator
architecture: transformer  # or gru
hidden_size: 128
layers: 2
decoder_layers: null
heads: 4
dropout: 0.1
label_smoothing: 0.0
beam_size: 4  # 1 is greedy
lr: 0.002
weight_decay: 0.01
warmup_steps: 50
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
