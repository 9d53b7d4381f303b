"""Checkpoint files, local or on any fsspec file system: written whole, and checked when read."""

import hashlib
import json
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_collate import files
from lightning_collate.errors import InputError
from lightning_collate.files import AnyPath

# These write and read by themselves, on local paths only, and may make a folder of a checkpoint.
SHARDING_STRATEGIES = (ModelParallelStrategy, FSDPStrategy, DeepSpeedStrategy)
DIGESTS = "digests.json"
LOCK = ".checkpoints.lock"
SECONDS_FOR_A_KILLED_RUN = 1  # Its ranks may take a moment to end.


def lock_folder(folder: AnyPath) -> files.Lock:
    """Makes the folder and locks it. It is refused if a live run has it."""
    files.make_folder(folder)
    lock = files.Lock(folder / LOCK)
    if not lock.acquire(SECONDS_FOR_A_KILLED_RUN):
        raise folder_in_use(folder)
    return lock


def folder_in_use(folder: AnyPath) -> InputError:
    name = files.hide_secrets(str(folder))
    return InputError(f"another run is writing to {name}: stop it, or choose another folder")


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own loses the earlier file when the disk is full, and reads damaged tensors."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with files.write_whole(files.as_path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: Any = None
    ) -> Any:
        with intact(files.as_path(path)) as file:
            return torch.load(file, map_location=map_location, weights_only=weights_only)


def save_sharded(trainer: Trainer, path: Path) -> None:
    """The ranks write a draft together, and then the first one puts it in place."""
    from torch.distributed.checkpoint import CheckpointException  # It is slow to import.

    holder = files.draft_folder(path, locked=True)
    draft = holder / path.name

    def begin() -> None:
        files.remove(holder)
        files.make_folder(holder)

    def finish() -> None:
        if draft.is_dir():
            files.write_text(draft / DIGESTS, _digests(draft))
        if path.is_dir() and not draft.is_dir():
            path.rename(holder / "earlier")
        files.put_in_place(draft, path)
        files.remove(holder)

    on_first_rank(trainer, begin)
    try:
        with files.blaming_disk(path, holder):
            trainer.save_checkpoint(draft, weights_only=False)
    except CheckpointException as error:  # It is no Exception, and holds the error of each rank.
        cause, _ = next(iter(error.failures.values()))
        raise files.cannot_write(path, cause.__context__ or cause) from error
    on_first_rank(trainer, finish)


@contextmanager
def intact(path: AnyPath) -> Iterator[IO[bytes]]:
    """The open file, if its CRCs fit. torch writes one for each tensor, but never checks them."""
    with path.open("rb") if isinstance(path, Path) else _downloaded(path) as file:
        if zipfile.is_zipfile(file):  # Anything else is left for torch to refuse.
            try:
                with zipfile.ZipFile(file) as archive:
                    # They are all 0 after `torch.serialization.set_crc32_options(False)`.
                    has_crcs = any(entry.CRC for entry in archive.infolist())
                    is_damaged = has_crcs and archive.testzip() is not None
            except Exception:  # A damaged directory can raise nearly anything.
                is_damaged = True
            if is_damaged:
                raise _damaged(path)
        file.seek(0)
        yield file


def require_intact(path: AnyPath) -> None:
    """For a checkpoint that something else has read: a file, or a folder of shards."""
    if path.is_file():
        with intact(path):
            return
    stored = path / DIGESTS
    if isinstance(path, Path) and stored.exists() and stored.read_text() != _digests(path):
        raise _damaged(path)


def read_plain_values(path: AnyPath) -> dict[str, Any] | None:
    """A checkpoint's numbers and text, or `None` if it cannot be read.

    It reads no tensor and runs no code, so it is quick and safe for any file.
    """
    try:
        if isinstance(path, Path) and path.is_dir():  # Lightning's shards, or DeepSpeed's
            path = next(file for name in ("meta.pt", "*/*states.pt") for file in path.glob(name))
        options: Any = {} if isinstance(path, Path) else {"block_size": 2**20}
        with path.open("rb", **options) as file, zipfile.ZipFile(file) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as pickled:
                return dict(_PlainUnpickler(pickled).load())
    except Exception:  # A damaged file can raise nearly anything.
        return None


class _Unread:
    """Stands in for each tensor and object."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Unread

    def persistent_load(self, _: Any) -> None:
        return None


def on_first_rank(trainer: Trainer, action: Callable[[], Any]) -> Any:
    """Every rank gets the result, or the error, so that none is left waiting."""
    result = message = None
    try:
        result = action() if trainer.is_global_zero else None
    except (InputError, OSError) as error:
        message = str(error)
    result, message = trainer.strategy.broadcast((result, message))
    if message is not None:
        raise InputError(message)
    return result


@contextmanager
def _downloaded(path: AnyPath) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        with path.open("rb") as source:
            shutil.copyfileobj(source, copy)
        yield copy


def _digests(folder: Path) -> str:
    digests = {}
    for shard in sorted(folder.rglob("*")):
        if shard.is_file() and shard.name != DIGESTS:
            with shard.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            digests[shard.relative_to(folder).as_posix()] = digest
    return json.dumps(digests, indent=1)


def _damaged(path: AnyPath) -> InputError:
    name = files.hide_secrets(str(path))
    return InputError(f"ckpt_path: {name} is damaged: its bytes do not fit their checksums")
