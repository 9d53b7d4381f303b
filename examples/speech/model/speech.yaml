_target_: speech.DigitGRU
hidden_size: 64
lr: 0.003
