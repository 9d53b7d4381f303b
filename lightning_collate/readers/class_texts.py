"""Texts whose class is the name of their file, or of their folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_collate.readers import limits
from lightning_collate.readers.class_levels import doubt_class_level
from lightning_collate.readers.labelled_texts import keep_complete
from lightning_collate.readers.layout import class_name, is_document, walk
from lightning_collate.readers.lines import placed_lines, read_whole, suffix_of
from lightning_collate.readers.records import LabelledText, Notes, ReadOptions, Source


def is_plain_text(path: Path) -> bool:
    suffix = suffix_of(path)
    is_text = suffix in (".txt", ".text", ".eml") or not re.match(r"\.[a-z]\w{0,7}$", suffix)
    return is_text and not is_document(path)


def open_class_files(files: Sequence[Path], options: ReadOptions) -> Source[LabelledText]:
    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"{files[0].parent}: a file a class, a text a line")
        rows = (
            (line, label, where)
            for file, label in zip(files, map(class_name, files), strict=True)
            for line, where in placed_lines(file, options.encoding)
        )
        return keep_complete(rows, options.label_separator, notes)

    return Source("class_files", list(files), {"train": read})


def open_text_folders(folders: Sequence[Path], options: ReadOptions) -> Source[LabelledText]:
    found = [(file, folder.name) for folder in folders for file in walk(folder)]

    def records(notes: Notes) -> Iterator[LabelledText]:
        for file, label in found:
            if is_plain_text(file):
                text = read_whole(file, options.encoding, limits.MAX_LINE_CHARACTERS)
                yield LabelledText(text.replace("\r\n", "\n").strip(), label, str(file))
            else:
                notes.drop("not a text file", str(file))

    def read(notes: Notes) -> Iterator[LabelledText]:
        notes.tell(f"{folders[0].parent}: a folder a class, a text a file")
        doubt_class_level((file for file, _ in found), folders[0].parent, notes)
        return keep_complete(records(notes), options.label_separator, notes)

    return Source("class_folders", [file for file, _ in found], {"train": read})
