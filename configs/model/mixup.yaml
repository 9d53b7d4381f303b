_target_: lightning_collate.ImageClassifier
architecture: small_cnn  # or torchvision's, as resnet18; or timm's, as timm/resnet18.a1_in1k
weights: null  # DEFAULT downloads pretrained ones; or a local file
freeze_backbone: false  # train only the last layer
backbone_lr: null  # null is lr
width: 32
dropout: 0.1
label_smoothing: 0.0
lr: 0.002
weight_decay: 0.01
warmup_steps: 10
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
