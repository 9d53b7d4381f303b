defaults:
  - seq2seq  # its options, and its model
  - _self_

_target_: favour_long.FavourLong
