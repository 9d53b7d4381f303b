tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${hydra:runtime.output_dir}
  name: tensorboard

# Short for the keys above. A key that you set at this level holds for every chosen logger.
_target_: ${.tensorboard._target_}
save_dir: ${.tensorboard.save_dir}
name: ${.tensorboard.name}
