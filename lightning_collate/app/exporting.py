"""`mode=export`: a checkpoint's model, as files that load without this package."""

import logging
from pathlib import Path

from lightning_collate.app.building import Config
from lightning_collate.app.stored_run import KEY, changes_in, read_checkpoint, rebuild
from lightning_collate.errors import InputError

log = logging.getLogger(__name__)


def export(config: Config) -> None:
    checkpoint = read_checkpoint(config["ckpt_path"])
    datamodule, model = rebuild(checkpoint, changes_in(config), config)
    if not callable(getattr(model, "export", None)):
        raise InputError(
            f"mode=export needs a model with an export(folder, datamodule) method, and "
            f"{type(model).__name__} has none"
        )
    if schema := checkpoint[KEY]["schema"]:
        datamodule.fix_schema(schema)  # so that the training data is not needed
    folder = Path(config["output_dir"])
    files = model.export(folder, datamodule) or ()
    log.info("Wrote %s to %s", ", ".join(Path(file).name for file in files) or "the model", folder)
