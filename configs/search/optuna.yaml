# @package _global_
# -m search=optuna needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: null  # that of the monitored score
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      model.lr: tag(log, interval(0.0003, 0.01))
      model.weight_decay: tag(log, interval(0.001, 0.3))
      model.dropout: interval(0.0, 0.4)
