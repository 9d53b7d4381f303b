"""What the two DataModules that tokenise have in common."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.errors import InputError
from lightning_collate.loading.identity import digest
from lightning_collate.readers.records import Notes, Source
from lightning_collate.readers.unlabelled import read_texts
from lightning_collate.storage.flat import FlatDataset
from lightning_collate.storage.vocabulary import TextOptions, Vocabulary


class TextDataModule(TaskDataModule):
    _default_tokenizer: str
    _default_vocab_size: int

    def __init__(
        self,
        path: Any = None,
        *,
        tokenizer: str | None = None,
        max_vocab_size: int | None = None,
        min_frequency: int = 1,
        lowercase: bool = False,
        max_length: int | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._read_options = replace(self._read_options, delimiter=delimiter, header=header)
        self._text_options = TextOptions(
            str(tokenizer or self._default_tokenizer),
            max_vocab_size or self._default_vocab_size,
            min_frequency,
            lowercase,
            max_length,
        )

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`, or `None` where the data is not text."""
        return self._vocabulary and self._vocabulary.tokenizer

    @property
    def vocab_size(self) -> int | None:
        return self._vocabulary.size if self._vocabulary else self._schema.get("vocab_size")

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self._schema["tokenizer"]) if "tokenizer" in self._schema else None

    @cached_property
    def _data_identity(self) -> dict[str, Any]:
        identity = super()._data_identity
        if self._vocabulary:
            tokens = ascii(sorted(self._vocabulary.tokenizer.get_vocab().items())).encode()
            identity["the vocabulary"] = digest(np.frombuffer(tokens, np.uint8))
        return identity

    def _texts(self, split: str, side: str, indices: list[int]) -> list[str] | None:
        """The texts as the user wrote them, where they are stored."""
        dataset = self.datasets[split]
        if not isinstance(dataset, FlatDataset) or f"{side}.text" not in dataset.store.layouts:
            return None
        column = dataset.store.ragged(f"{side}.text")
        return [column.text(row) for row in dataset.rows[indices]]

    def _unlabelled(self, inputs: Path | list[Any]) -> Source[Any]:
        def read(notes: Notes) -> Any:
            assert self._text_record is not None
            if isinstance(inputs, Path):
                texts: Any = read_texts(inputs, self._read_options, notes)
            else:
                texts = ((text, f"input {index}") for index, text in enumerate(inputs))
            for text, where in texts:
                if not isinstance(text, str):
                    raise InputError(f"{where} must be a text, not {text!r:.60}")
                yield self._text_record(text.strip(), "", where)

        return Source("inputs", [], {"predict": read})
