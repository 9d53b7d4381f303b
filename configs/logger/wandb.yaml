# Needs the `wandb` extra. Add any other argument of WandbLogger with a +.
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${hydra:runtime.output_dir}
  project: lightning-collate
  name: null
  id: null  # of the run to continue
  offline: false
  entity: null
  group: null
  tags: []
