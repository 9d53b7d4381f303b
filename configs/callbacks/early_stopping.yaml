early_stopping:
  _target_: lightning_collate.app.callbacks.EarlyStopping
  monitor: null  # by default the score that chooses best.ckpt
  mode: null  # min or max; by default that score's direction, or min for a loss
  patience: 3  # validations without an improvement
  min_delta: 0.0
