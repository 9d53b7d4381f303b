_target_: lightning_collate.ImageClassifier
architecture: small_cnn  # or a torchvision classifier, such as resnet18
weights: null  # DEFAULT downloads pretrained ones
width: 32
dropout: 0.1
label_smoothing: 0.0
lr: 0.002
weight_decay: 0.01
warmup_steps: 10
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
