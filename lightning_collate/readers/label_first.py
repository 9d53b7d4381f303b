"""Lines that start with their label: fastText's `__label__x text`, TREC's `NUM:dist text`."""

import re
from collections.abc import Iterator
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.labelled_texts import keep_complete
from lightning_collate.readers.lines import first_lines, read_lines, suffix_of
from lightning_collate.readers.records import LabelledText, Notes, ReadOptions, Source

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")
TREC_LABEL = re.compile(r"\s*[A-Z]+:[a-z]+\s")


def recognise_label_first(path: Path, encoding: str) -> str | None:
    lines = first_lines(path, encoding)
    if sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) * 2 > len(lines):
        return "fasttext"
    if sum(bool(TREC_LABEL.match(line)) for line in lines) * 2 > len(lines):
        return "trec"
    return "label_first" if suffix_of(path) == ".label" else None


def open_label_first(path: Path, kind: str, options: ReadOptions) -> Source[LabelledText]:
    separator = options.label_separator or (":" if kind == "trec" else None)

    def records(notes: Notes) -> Iterator[LabelledText]:
        for number, line in enumerate(read_lines(path, options.encoding), 1):
            where = f"{path}:{number}"
            if not line.strip():
                notes.drop("empty row", where)
            elif kind == "fasttext":
                yield _fasttext(line, where)
            else:
                label, text = [*line.split(maxsplit=1), ""][:2]
                if kind == "trec" and ":" not in label:
                    raise InputError(f"{where}: the line does not start with COARSE:fine")
                yield LabelledText(text.strip(), label, where)

    def read(notes: Notes) -> Iterator[LabelledText]:
        if kind == "trec" and not options.label_separator:
            notes.tell("TREC's coarse classes; datamodule.format=label_first keeps the fine ones")
        return keep_complete(records(notes), separator, notes)

    return Source(kind, [path], {"train": read})


def _fasttext(line: str, where: str) -> LabelledText:
    labels = set(FASTTEXT_LABEL.findall(line))
    if len(labels) != 1:
        raise InputError(f"{where}: {len(labels)} __label__ words, but a text needs exactly one")
    return LabelledText(FASTTEXT_LABEL.sub("", line).strip(), labels.pop(), where)
