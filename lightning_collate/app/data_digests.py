"""Digests of all the data that a run's scores come from, to notice that it has changed."""

import functools
import json
import logging
import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

from lightning_collate.app.building import Config
from lightning_collate.datamodules.splits import split_of
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.loading.mixture import Mixture
from lightning_collate.loading.streams.libraries import is_stream
from lightning_collate.loading.streams.stream import Stream
from lightning_collate.files import file_digest
from lightning_collate.storage.fingerprint import fingerprint
from lightning_collate.storage.flat import FlatDataset

log = logging.getLogger(__name__)

Digests = dict[str, Any]  # a part of the data, as a message names it -> its digest
LARGEST_HASHED_BYTES = 256 * 2**20


def data_digests(datamodule: Any, options: Config) -> Digests:
    """Of a DataModule that has been set up for `fit`, and was built from `options`."""
    digests = dict(datamodule.data_identity())
    if prepared := datamodule.prepared_data:
        digests["the validation or test data"] = prepared.held_out_digest
    else:  # a Dataset that loads its samples has no fingerprint, but its files may be at hand
        for name, value in options.items():
            if is_hashable_file(value):
                digests[f"the file at datamodule.{name}"] = file_digest(Path(value))
    for name, dataset in datamodule.raw_datasets.items():
        if is_stream(dataset):
            sources = dataset.sources if isinstance(dataset, Mixture) else [dataset]
            shards = [each.identity() for each in sources if isinstance(each, Stream)]
            digests[f"the shards of the {name} split"] = shards
        elif split_of(name) != "predict" and isinstance(dataset, Sized):
            content = None if isinstance(dataset, FlatDataset) else fingerprint(dataset)
            digests[f"the {name} split"] = [len(dataset), content]
    return json.loads(json.dumps(digests, default=str))


def is_hashable_file(value: Any) -> bool:
    is_file = isinstance(value, str) and os.path.isfile(value)
    return is_file and os.path.getsize(value) <= LARGEST_HASHED_BYTES


def digests_without_trainer(datamodule: Any, options: Config) -> Digests | None:
    """`None`, with a warning, if the data needs a Trainer or lies on another machine."""
    try:
        datamodule.prepare_data()
        datamodule.setup("fit")
        return data_digests(datamodule, options)
    except Exception as error:  # a user's DataModule can raise anything
        log.warning("Warning: cannot check that the finished jobs' data is unchanged: %s", error)
        return None


def require_same_data(then: Digests | None, now: Digests | None, run: str) -> None:
    if then is None or now is None:
        return
    if now.get("the training data") == f"{UNSHOWN}None" and not any("file" in p for p in now):
        _warn_of_unknown_content()
    if changed := [part for part in then if now.get(part) != then[part]]:
        raise InputError(
            f"cannot resume: {changed[0]} changed since {run} was trained. Restore the data, or "
            "choose another output_dir"
        )


@functools.cache
def _warn_of_unknown_content() -> None:
    log.warning(
        "Warning: the Dataset loads its own samples, so a change in them is not noticed. The "
        "DataModule's data_identity() can return a version or a digest."
    )
