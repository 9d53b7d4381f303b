# @package _global_
# One epoch on the CPU, in one process. A NaN in the backward pass raises where it arose.
trainer:
  max_epochs: 1
  accelerator: cpu
  devices: 1
  strategy: auto
  detect_anomaly: true
