"""Lines that start with their label: fastText's `__label__x text`, TREC's `NUM:dist text`."""

import re
from collections.abc import Iterator
from pathlib import Path

from lightning_collate.errors import InputError
from lightning_collate.readers.choices import Ambiguous
from lightning_collate.readers.labelled_texts import keep_complete
from lightning_collate.readers.lines import most_lines, placed_lines, suffix_of
from lightning_collate.readers.records import LabelledText, Notes, ReadOptions, Source

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: ,(?: |$))?")
TREC_LABEL = re.compile(r"[A-Z]+:[a-z]+\s")


def recognise_label_first(path: Path, encoding: str) -> str | None:
    if most_lines(path, encoding, FASTTEXT_LABEL.search):
        return "fasttext"
    if most_lines(path, encoding, TREC_LABEL.match):
        return "trec"
    return "label_first" if suffix_of(path) == ".label" else None


def open_label_first(path: Path, kind: str, options: ReadOptions) -> Source[LabelledText]:
    separator = options.label_separator or (":" if kind == "trec" else None)

    def records(notes: Notes) -> Iterator[LabelledText]:
        if kind == "trec" and not options.label_separator:
            notes.tell("TREC's coarse classes; datamodule.format=label_first keeps the fine ones")
        for line, where in placed_lines(path, options.encoding):
            if not line:
                notes.drop("empty row", where)
            elif kind == "fasttext":
                yield _fasttext(line, where, options)
            else:
                label, text = [*line.split(maxsplit=1), ""][:2]
                if kind == "trec" and ":" not in label:
                    raise InputError(f"{where}: the line does not start with COARSE:fine")
                yield LabelledText(text.strip(), label, where)

    return Source(kind, [path], {"train": lambda n: keep_complete(records(n), separator, n)})


def _fasttext(line: str, where: str, options: ReadOptions) -> LabelledText:
    labels = tuple(dict.fromkeys(FASTTEXT_LABEL.findall(line)))
    if len(labels) != 1 and not options.multi_label:
        problem = f"{where}: {len(labels)} __label__ words, but a text needs exactly one"
        raise Ambiguous(problem, [{"multi_label": True}])
    text = FASTTEXT_LABEL.sub("", line).strip()
    return LabelledText(text, labels if options.multi_label else labels[0], where)
