"""What the two DataModules that tokenise have in common."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from attrs import field

from lightning_collate.datamodules.streaming import HEAD_ROWS, StreamOptions, stream_options
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import digest
from lightning_collate.readers.records import Notes, Record
from lightning_collate.readers.refusals import Ambiguous
from lightning_collate.readers.text import read_texts
from lightning_collate.storage.prepared import Schema
from lightning_collate.storage.vocabulary import TextOptions, Vocabulary, load_vocabulary

MOST_ROWS_TO_FIT = 500_000
MOST_CHARACTERS = 1_000_000  # of a text: tokenising takes about 200 bytes of memory for each
# Training BPE takes time by the square of a word's length.
LONG_WORD = re.compile(r"(?<!\S)(\S{10000})\S+")


@with_options
class TextDataModule(TaskDataModule):
    """Keeps each side twice: as token ids under `<side>`, and as written under `<side>.text`."""

    default_tokenizer: ClassVar[str]
    default_vocab_size: ClassVar[int]

    _tokenizer: str | None = field(default=None, alias="tokenizer")
    max_vocab_size: int | None = None
    min_frequency: int = 1
    lowercase: bool = False
    max_length: int | None = None
    delimiter: str | None = None
    header: bool | None = None
    streaming: bool = False
    head_rows: int = HEAD_ROWS

    _own_vocabulary: Vocabulary | None = field(default=None, init=False)

    def _check_options(self) -> None:
        super()._check_options()
        self._text_options()

    @property
    def _streaming(self) -> StreamOptions | None:
        return stream_options(self)

    def _text_options(self) -> TextOptions:
        kind = str(self._tokenizer or self.default_tokenizer)
        size = self.max_vocab_size or self.default_vocab_size
        return TextOptions(kind, size, self.min_frequency, self.lowercase, self.max_length)

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`, or `None` where the data is not text."""
        return self._vocabulary and self._vocabulary.tokenizer

    @property
    def vocab_size(self) -> int | None:
        return self._vocabulary.size if self._vocabulary else self.data_schema.get("vocab_size")

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"text": self._text_options().cache_key()}

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterator[Record]:
        if isinstance(inputs, Path):
            trained_on = (self._fixed_schema or {}).get("input_column")
            texts: Any = read_texts(inputs, self._read_options, notes, trained_on)
        else:
            texts = ((text, f"input {index}") for index, text in enumerate(inputs))
        for text, where in texts:
            if not isinstance(text, str):
                raise InputError(f"{where} must be a text, not {text!r:.60}")
            yield Record(text.strip(), "", where)

    def data_identity(self) -> dict[str, Any]:
        identity = super().data_identity()
        if self._vocabulary:
            tokens = ascii(sorted(self._vocabulary.tokenizer.get_vocab().items())).encode()
            identity["the vocabulary"] = digest(np.frombuffer(tokens, np.uint8))
        return identity

    def data_facts(self) -> dict[str, Any]:
        if not (self._vocabulary and (data := self.prepared_data)):
            return super().data_facts()
        unknown, total = np.zeros((2, len(data.store.array("keys"))), np.int64)
        for column in (data.store.ragged(side) for side in data.fields if side != "labels"):
            places = np.flatnonzero(column.values == self._vocabulary.unk_id)
            unknown += np.diff(places.searchsorted(column.offsets))
            total += np.diff(column.offsets)
        rows = {split: data.rows(split) for split in self.datasets}
        rates = {split: float(unknown[r].sum() / total[r].sum()) for split, r in rows.items()}
        facts = {"vocab_size": self._vocabulary.size, "unknown_token_rate": rates}
        return super().data_facts() | facts

    @property
    def _vocabulary(self) -> Vocabulary | None:
        if self._own_vocabulary is None and (stored := self.data_schema.get("tokenizer")):
            self._own_vocabulary = Vocabulary(stored)  # not the shared one: users may change it
        return self._own_vocabulary

    def _unload(self) -> None:
        self._own_vocabulary = None
        super()._unload()

    def _fitted(self, texts: Iterable[tuple[str, str]]) -> Schema:
        """The schema of a tokenizer for these (text, where)."""
        bounded = (self._bounded(text, where) for text, where in texts)
        shortened = (LONG_WORD.sub(r"\1", t) if len(t) > 10_000 else t for t in bounded)
        return {"tokenizer": self._text_options().fit(shortened)}

    def _bounded(self, text: str, where: str) -> str:
        if len(text) > MOST_CHARACTERS and self.max_length is None:
            problem = f"{where}: a text has {len(text):,} characters, over {MOST_CHARACTERS:,}"
            raise Ambiguous(f"{problem}; it can be cut", [{"max_length": 4096}])
        return text[:MOST_CHARACTERS]

    def _tokenised(
        self, side: str, texts: list[str], schema: Schema, notes: Notes, **markers: bool
    ) -> dict[str, Any]:
        if "tokenizer" not in schema:
            raise InputError(
                "the checkpoint was trained on numeric series or ids, and this is text"
            )
        vocabulary = load_vocabulary(schema["tokenizer"])
        ids, cut = vocabulary.encode(texts, max_length=self.max_length, **markers)
        notes.count(f"cut {{}} {side}(s) to max_length={self.max_length}", cut)
        return {side: ids, f"{side}.text": texts}
