# Validates, and saves, a moving average of the weights.
ema:
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.99  # averages over about 1 / (1 - decay) steps
