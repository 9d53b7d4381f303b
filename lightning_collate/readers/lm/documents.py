"""Plain text files as documents."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from lightning_collate.readers import layout
from lightning_collate.readers.class_texts import is_plain_text
from lightning_collate.readers.lines import read_lines, suffix_of
from lightning_collate.readers.lm.options import LmOptions
from lightning_collate.readers.records import Notes, Record, Source

UNITS = ("file", "paragraph", "line")
ABOUT_THE_DATA = re.compile(r"read_?me|licen[cs]e|copying|notice|changelog|citation", re.I)


def is_text_file(file: Path) -> bool:
    """Other tasks take Markdown for a description of the data; here it may be the data."""
    is_prose = suffix_of(file) in (".md", ".rst") and not ABOUT_THE_DATA.match(file.name)
    return is_prose or is_plain_text(file)


def open_documents(groups: Mapping[str, Sequence[Path]], options: LmOptions) -> Source[Record]:
    """`groups` holds the files of each split."""

    def read(split: str, notes: Notes) -> Iterator[Record]:
        files = layout.listing(groups[split])
        notes.tell(f"{files}: plain text, and each {options.documents} is one document")
        for file in groups[split]:
            for record in _documents(file, options, notes):
                if record.input.strip():
                    yield record
                else:
                    notes.drop("blank text", record.where)

    files = [file for group in groups.values() for file in group]
    return Source("text", files, {split: partial(read, split) for split in groups})


def _documents(file: Path, options: LmOptions, notes: Notes) -> Iterator[Record]:
    lines = enumerate(read_lines(file, options.encoding), 1)
    if options.documents == "line":
        yield from (Record(line.strip(), None, f"{file}:{number}") for number, line in lines)
    elif options.documents == "file":
        yield from _in_parts(lines, file, options, notes)
    else:
        for has_text, paragraph in groupby(lines, lambda line: bool(line[1].strip())):
            if has_text:
                yield from _in_parts(paragraph, file, options, notes)


def _in_parts(
    lines: Iterator[tuple[int, str]], file: Path, options: LmOptions, notes: Notes
) -> Iterator[Record]:
    """A long text comes in parts, so that memory stays bounded and some can be held out."""
    part: list[str] = []
    extra: dict[str, bool] = {}
    size, first = 0, 0
    for number, line in lines:
        if not first and not line.strip():
            continue
        first = first or number
        if size >= options.part_characters and line.strip():
            notes.count("long texts are read in parts, with {} break(s) at line ends", 1)
            text = "\n".join(part) + "\n"
            yield Record(text, None, f"{file}:{first}", extra=extra | {"unfinished": True})
            # A sample's first token is not predicted, so the next part repeats the line end.
            part, size, first, extra = [""], 0, number, {"continued": True}
        part.append(line)
        size += len(line) + 1
    yield Record("\n".join(part).rstrip(), None, f"{file}:{first or 1}", extra=extra)
