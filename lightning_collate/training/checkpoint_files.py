"""Checkpoint files, local or on any fsspec file system: written whole, and checked when read."""

import hashlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from upath import UPath

from lightning_collate.errors import InputError

Location = Path | UPath
# These write and read by themselves, on local paths only, and may make a folder of a checkpoint.
SHARDING_STRATEGIES = (ModelParallelStrategy, FSDPStrategy, DeepSpeedStrategy)
DIGESTS = "digests.json"


def located(path: Any) -> Location:
    """A `Path`, or for a URL such as `s3://bucket/run` an object with the same methods."""
    if "://" not in str(path):
        return Path(str(path)).expanduser()
    try:
        remote = path if isinstance(path, UPath) else UPath(str(path))
        remote.fs.invalidate_cache()  # another job may have written there since the last listing
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {path}: {error}") from error
    return remote


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own loses the earlier file when the disk is full, and reads damaged tensors."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        write_whole(located(path), lambda file: torch.save(checkpoint, file))

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: Any = None
    ) -> Any:
        with intact(located(path)) as file:
            return torch.load(file, map_location=map_location, weights_only=weights_only)


def write_whole(path: Location, write: Callable[[IO[bytes]], Any]) -> None:
    """Write beside `path` and then rename, so that a failure leaves an earlier file as it was."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        if isinstance(draft, Path):
            draft.parent.mkdir(parents=True, exist_ok=True)
        else:
            draft.fs.makedirs(draft.parent.path, exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            if isinstance(draft, Path):
                file.flush()
                os.fsync(file.fileno())
        if isinstance(draft, Path):
            os.replace(draft, str(path))
        else:
            draft.fs.mv(draft.path, UPath(path).path)
    except Exception as error:  # each file system has errors of its own
        with suppress(Exception):
            draft.unlink()
        # torch reports a failed write as a RuntimeError.
        cause = error.__context__ or error if isinstance(error, RuntimeError) else error
        raise InputError(f"cannot write {path}: {cause}; an earlier one there is whole") from error


def copy_whole(source: Location, target: Location) -> None:
    if isinstance(source, Path) and source.is_dir():
        shutil.copytree(source, str(target))
    else:
        with source.open("rb") as content:
            write_whole(target, lambda file: shutil.copyfileobj(content, file))


@contextmanager
def intact(path: Location) -> Iterator[IO[bytes]]:
    """The open file, if its CRCs fit. torch writes one for each tensor, but never checks them."""
    with path.open("rb") if isinstance(path, Path) else _downloaded(path) as file:
        if zipfile.is_zipfile(file):  # anything else is left for torch to refuse
            try:
                with zipfile.ZipFile(file) as archive:
                    # They are all 0 after `torch.serialization.set_crc32_options(False)`.
                    has_crcs = any(entry.CRC for entry in archive.infolist())
                    is_damaged = has_crcs and archive.testzip() is not None
            except Exception:  # a damaged directory can raise nearly anything
                is_damaged = True
            if is_damaged:
                raise _damaged(path)
        file.seek(0)
        yield file


def require_intact(path: Location) -> None:
    """For a checkpoint that something else has read: a file, or a folder of shards."""
    if path.is_file():
        with intact(path):
            return
    stored = path / DIGESTS
    if isinstance(path, Path) and stored.exists() and stored.read_text() != _digests(path):
        raise _damaged(path)


def save_sharded(trainer: Trainer, path: Path) -> None:
    """The ranks write a draft together, and then the first one puts it in place."""
    draft, earlier = (path.with_name(f".{path.name}.{ending}") for ending in ("draft", "earlier"))
    on_first_rank(trainer, lambda: remove(draft))
    trainer.save_checkpoint(draft, weights_only=False)

    def put_in_place() -> None:
        if draft.is_dir():
            (draft / DIGESTS).write_text(_digests(draft))
        if path.is_dir() or draft.is_dir() and path.exists():  # a rename cannot replace a folder
            remove(earlier)
            path.rename(earlier)
        draft.replace(path)
        remove(earlier)

    on_first_rank(trainer, put_in_place)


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
def _downloaded(path: UPath) -> Iterator[IO[bytes]]:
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


def remove(*paths: Any) -> None:
    """Files, or local folders of shards, if they exist."""
    for path in paths:
        if isinstance(path, Path) and path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def _damaged(path: Location) -> InputError:
    return InputError(f"ckpt_path: {path} is damaged: its bytes do not fit their checksums")
