csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: logs

# Short for the keys above. A key that you set at this level holds for every chosen logger.
_target_: ${.csv._target_}
save_dir: ${.csv.save_dir}
name: ${.csv.name}
