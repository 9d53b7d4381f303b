_target_: lightning_collate.Detector
architecture: small  # or a torchvision builder, such as fasterrcnn_resnet50_fpn
weights: null  # DEFAULT downloads pretrained ones
min_size: null  # images are scaled to this short side
dropout: 0.0
lr: 0.002
weight_decay: 0.01
warmup_steps: 30
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
