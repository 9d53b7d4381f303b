defaults:
  - task  # path, the splits, batching and workers
  - _self_

_target_: speech.SpokenDigits
