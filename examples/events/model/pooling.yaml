_target_: events.Pooling
lr: 0.02
