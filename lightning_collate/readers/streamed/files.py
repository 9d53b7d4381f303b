"""Which shards a location stands for, by split, and their bytes."""

import io
from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import IO, Any, NamedTuple

from lightning_collate.errors import InputError
from lightning_collate.readers import layout, remote, shards
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.faults import explained
from lightning_collate.readers.lines import suffix_of
from lightning_collate.readers.locations import listed_splits, matches, names_in
from lightning_collate.readers.remote import ListedFile, RangeReader
from lightning_collate.readers.tables import TABLE_SUFFIXES

FORMATS = ("jsonl", "parquet")
NOT_A_SHARD = "it is not JSON Lines or Parquet"


class Listing(NamedTuple):
    splits: dict[str, list[ListedFile]]
    unused: dict[str, str]  # a file's URL -> why it is not read
    doubts: list[str]


def list_shards(location: Any, format: str | None, taken: Sequence[str]) -> Listing:
    """Names give the splits, as for cached data. `taken` are splits that are given elsewhere."""
    found = {path: files for name in names_in(location) for path, files in _find(name).items()}
    by_path = {Path("/", file.path): file for files in found.values() for file in files}
    data = {p: file for p, file in by_path.items() if not _is_bookkeeping(p) or len(by_path) == 1}
    unused = {file.url: NOT_A_SHARD for file in data.values() if not format_of(file, format)}
    paths = [path for path, file in data.items() if file.url not in unused]
    # A list or a glob is exact, and a folder may hold other things too.
    if not paths or not unused.keys().isdisjoint(data[p].url for p in _named(found) if p in data):
        raise InputError(
            f"streaming reads JSON Lines and Parquet, and {location} has "
            f"{layout.listing(unused, 3) or 'no files'}. Set datamodule.streaming=false, or "
            "datamodule.format=jsonl or parquet if only the names do not say so"
        )
    [root, *others] = _named(found)
    if others or root in by_path:
        groups = listed_splits(paths, taken) if len(paths) > 1 else {"train": paths}
    else:
        groups = _folders_splits(root, paths, data)
    used = {path for group in groups.values() for path in group}
    unused |= {data[path].url: "it is no shard of a split" for path in paths if path not in used}
    doubts = [shards.doubt_about(group) for group in groups.values() if shards.are_counted(group)]
    # Not an error: Spark writes such a file for a partition that has no rows.
    if empty := [data[path].url for path in paths if path in used and not data[path].size]:
        doubts.append(f"{len(empty)} shard(s) have 0 bytes: {layout.listing(empty)}")
    splits = {split: [data[path] for path in group] for split, group in groups.items()}
    return Listing(splits, unused, list(filter(None, doubts)))


def format_of(file: ListedFile, stated: str | None) -> str | None:
    found = stated or TABLE_SUFFIXES.get(suffix_of(Path(file.path)))
    return found if found in FORMATS else None


def open_bytes(file: ListedFile, request_bytes: int) -> IO[bytes]:
    """The file as it was listed. A remote one is fetched `request_bytes` at a time."""
    if remote.has_protocol(file.url):
        file.require_unchanged()
        return io.BufferedReader(RangeReader(file), request_bytes)
    if _local(Path(file.path)) != file:
        raise InputError(f"{file.url} has changed since the run listed it")
    return open(file.path, "rb")


def _named(found: dict[str, list[ListedFile]]) -> list[Path]:
    return [Path("/", path) for path in found]


def _find(name: str) -> dict[str, list[ListedFile]]:
    if remote.has_protocol(name):
        return remote.find(name)
    paths = [Path(match).expanduser().absolute() for match in matches(name)]
    return {str(p): list(map(_local, layout.walk(p) if p.is_dir() else [p])) for p in paths}


def _local(path: Path) -> ListedFile:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    with explained(f"{path} cannot be read", OSError):
        status = path.stat()
    return ListedFile(str(path), str(path), status.st_size, "", str(status.st_mtime_ns))


def _is_bookkeeping(path: Path) -> bool:
    return layout.is_document(path) or path.name in ("_SUCCESS", "_metadata", "_common_metadata")


def _folders_splits(
    root: Path, paths: list[Path], files: dict[Path, ListedFile]
) -> dict[str, list[Path]]:
    """A stream cannot compare the files' rows, so only their names can show them to be shards."""
    grouping = shards.group_by_split(paths, lambda path: layout.split_of_path(path, root))
    chosen, rivals = grouping.chosen.get("train"), grouping.rivals.get("train", [])
    is_plain = not chosen or shards.is_plain_choice(chosen, rivals)
    if chosen and (not is_plain or shards.are_named_folds(grouping.chosen)):
        first = files[chosen[0]].url
        folder = first.removesuffix(chosen[0].relative_to(root).as_posix())
        suffix = mode(path.suffix for path in paths)
        raise Ambiguous(
            f"{folder}: {layout.listing([*chosen[:2], *(rival[0] for rival in rivals)], 5)} are "
            "not named like the shards of one split; a glob reads all that it matches",
            [{"path": f"{folder}**/*{suffix}"}, {"path": first}],
        )
    return grouping.chosen
