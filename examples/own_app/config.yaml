defaults:
  - datamodule: seq2seq
  - _self_

hydra:
  run:
    dir: runs/own_app
  sweep:
    dir: runs/own_app
