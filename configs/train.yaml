defaults:
  - _self_
  - trainer: default
  - logger: csv
  - callbacks: null
  - model: null  # the datamodule chooses its task's, through lightning_collate_task/
  - datamodule: seq2seq
  - experiment: null
  - search: null
  - debug: null
  - override hydra/help: lightning_collate
  - override hydra/job_logging: none

mode: train  # train, test, predict, inspect or export
output_dir: runs/${oc.env:LIGHTNING_COLLATE_RUN,${now:%Y-%m-%d_%H-%M-%S_%f}}  # where a run writes; under SLURM, named by the job's id
seed: 0  # of the weights, the order and all augmentation
resume: false  # continue the run or the sweep in output_dir; start it if there is none
ckpt_path: null  # to continue, test, predict or export from; `last` continues output_dir's run, if any
allow_changes: []  # what may differ from the run that is continued or tested: code, data, or keys
input: null  # what mode=predict reads
probabilities: false  # mode=predict gives each class's too
draw: false  # true, or a number: draw predictions on their images, in output_dir/drawn
score_before: false  # also score the model before it trains, as before/val/... and before/test/...
required_data: null  # what an experiment needs at datamodule.path, in place of the generated sample
trust_checkpoint: false  # let a checkpoint's config import and call anything

checkpoint:  # for last.ckpt and best.ckpt
  folder: null  # by default output_dir/checkpoints; may be a URL, such as s3://bucket/run
  every_minutes: 10  # last.ckpt is also written after each epoch, and on SIGTERM
  every_n_steps: null  # also write last.ckpt after so many optimiser steps
  monitor: null  # what best.ckpt is best at; by default the model's `monitor`, or val/loss
  mode: null  # min or max; by default the model's `monitor_mode`, or what its metric or an exact name says
  check_finite: true  # a loss that is NaN or inf ends the run

sweep:  # for -m search=optuna
  stop_after_failures: 5  # if so many trials have failed and none has worked; null never stops
  prune: false  # end a trial whose score is worse than the median of the earlier ones
  prune_after_trials: 5  # prune none until so many have finished
  prune_after_validations: 1  # nor before a trial's validation of this number

hydra:
  output_subdir: null  # the run writes .hydra/ itself, once it owns the folder, and without secrets
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  callbacks:
    hide_secrets:
      _target_: lightning_collate.app.secrets.HideSecrets
    sweep_table:
      _target_: lightning_collate.app.sweeps.sweep.WatchSweep
