# @package _global_
# Prints the time spent in each hook.
defaults:
  - default

trainer:
  profiler: simple
  detect_anomaly: false
