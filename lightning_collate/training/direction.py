# MOVED
# ruff: noqa
from lightning_collate.training.monitor import mode_of as mode_by_name
