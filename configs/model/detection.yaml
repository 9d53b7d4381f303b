_target_: lightning_collate.Detector
architecture: small  # or torchvision's, as fasterrcnn_resnet50_fpn; or a backbone, as timm/resnet18.a1_in1k
weights: null  # DEFAULT downloads pretrained ones; or a local file
freeze_backbone: false
backbone_lr: null  # null is lr
min_size: null  # images are scaled to this short side; of a list, one at random in training
dropout: 0.0
lr: 0.002
weight_decay: 0.01
warmup_steps: 30
decay_epochs: null  # the rate falls in a line over this many epochs; null keeps it level
