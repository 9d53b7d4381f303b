_target_: lightning_collate.RNNClassifier
cell: gru  # rnn, gru or lstm
embedding_size: 64
hidden_size: 128
layers: 1
bidirectional: true
dropout: 0.2
label_smoothing: 0.0
lr: 0.003
weight_decay: 0.01
warmup_steps: 20
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
