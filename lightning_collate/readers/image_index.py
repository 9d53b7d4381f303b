"""Find an annotation's image, even if the stated path is from another machine."""

import hashlib
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path, PurePosixPath

from lightning_collate.errors import InputError
from lightning_collate.readers.files.cache_folder import entry_draft
from lightning_collate.readers.files.lines import suffix_of
from lightning_collate.readers.layout import SPLITS, is_image, split_of_path, walk

PARTS_OF_A_DATA_SET = {"annotations", "annotation", "labels", "images", "jpegimages"}


def root_of(data: Path) -> Path:
    """The folder that holds both the annotations and the images."""
    folder = data if data.is_dir() else data.parent
    if folder.name.lower() not in PARTS_OF_A_DATA_SET:
        return folder
    files = walk(folder)
    annotated = any(suffix_of(file) in (".xml", ".json", ".txt") for file in files)
    return folder if annotated and any(map(is_image, files)) else folder.parent


class ImageIndex:
    """Every file of the data set that `data` belongs to, with its images indexed by name."""

    def __init__(self, data: Path, cache_dir: Path | None = None) -> None:
        self.root = root_of(data)
        self.files = walk(self.root)
        self.images = [file for file in self.files if is_image(file)]
        self.found: set[Path] = set()  # the images that annotations have named so far
        self._cache_dir = cache_dir
        self._by_name: dict[str, list[Path]] = {}
        for image in self.images:
            for key in (image.name, image.stem):
                self._by_name.setdefault(key.casefold(), []).append(image)

    def by_folder(self, files: Sequence[Path]) -> dict[str, list[Path]]:
        """Files by the split that their folders state. Without a train folder, the rest train."""
        groups: dict[str | None, list[Path]] = {}
        for file in files:
            groups.setdefault(split_of_path(file.parent, self.root), []).append(file)
        groups.setdefault("train", groups.get(None, []))
        return {split: groups[split] for split in SPLITS if groups.get(split)}

    def file_of(self, content: bytes) -> Path:
        """A file in the cache for an image that a table or an annotation holds as bytes."""
        assert self._cache_dir is not None
        entry = self._cache_dir / "images" / hashlib.blake2b(content, digest_size=16).hexdigest()
        if not entry.exists():
            with entry_draft(entry, locked=False, sync=False) as draft:
                draft.write_bytes(content)
        return entry

    def has(self, name: str) -> bool:
        return PurePosixPath(name.replace("\\", "/")).name.casefold() in self._by_name

    def find(self, name: str, annotation: Path, prefer: str | None = None) -> Path | None:
        """`name` is a path, with or without its suffix, that the file `annotation` refers to.

        `prefer` is the split to look in first, if the annotation's own name states none.
        """
        stated = PurePosixPath(name.strip().replace("\\", "/"))
        found = self._by_name.get(stated.name.casefold(), [])
        # Splits often reuse file names, so look only in the annotation's own split.
        if own := split_of_path(annotation.parent, self.root):
            found = [f for f in found if split_of_path(f.parent, self.root) in (own, None)]
        if len(found) < 2:
            return found[0] if found else None
        split = split_of_path(annotation, self.root) or prefer

        def closeness(image: Path) -> tuple[int, int, bool, int, bool, bool]:
            parents = [image.parent.parts[::-1], stated.parent.parts[::-1]]
            return (
                len(commonprefix(parents)),
                len(commonprefix([image.parts, annotation.parts])),
                split_of_path(image.parent, self.root) == split,
                image.parent.name in (annotation.parent.name, annotation.stem.partition("_")[2]),
                bool({"images", "JPEGImages"}.intersection(image.parts[-3:])),  # and not masks
                stated.name in (image.name, image.stem),
            )

        best, second, *_ = sorted(found, key=closeness, reverse=True)
        if closeness(best) == closeness(second):
            raise InputError(f"{annotation}: {name} may be {best} or {second}")
        return best
