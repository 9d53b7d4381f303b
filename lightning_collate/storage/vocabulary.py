"""Text to token ids and back, on the `tokenizers` library."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lightning_collate.core.kernels import Chained
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.storage.flat import Ragged

PAD, SOS, EOS, UNK = "<pad>", "<s>", "</s>", "<unk>"
TRAINED_KINDS = ("chars", "words", "bpe")
# The names under which pretrained tokenizers keep these. PAD is never one of the others.
KNOWN_NAMES = {
    "pad_id": (PAD, "[PAD]"),
    "sos_id": (SOS, "<bos>", "[CLS]"),
    "eos_id": (EOS, "<eos>", "[SEP]", "<|endoftext|>"),
    "unk_id": (UNK, "[UNK]"),
}
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = rf"▁?(?:[{UNSPACED_SCRIPTS}]|[\w&&[^{UNSPACED_SCRIPTS}]]+|[^\w▁])"


class Vocabulary:
    """A tokenizer and its special ids. It is stored as the tokenizer's JSON."""

    pad_id: int
    sos_id: int
    eos_id: int
    unk_id: int

    def __init__(self, json: str) -> None:
        self.tokenizer = Tokenizer.from_str(json)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        for attribute, names in KNOWN_NAMES.items():
            known = [name for name in names if self.tokenizer.token_to_id(name) is not None]
            name = (known or names)[0]
            self.tokenizer.add_special_tokens([name])
            setattr(self, attribute, self.tokenizer.token_to_id(name))
        self.tokenizer.encode_special_tokens = True  # a literal "<pad>" in the data stays text
        self.size = max(self.tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokenizer.to_str(),)

    def encode(
        self,
        texts: Sequence[str],
        *,
        sos: bool = False,
        eos: bool = False,
        own: bool = False,
        max_length: int | None = None,
    ) -> tuple[Chained, int]:
        """int32 ids, and how many texts were cut. `max_length` counts special tokens, which stay.

        `own` adds the tokenizer's own special tokens, and `eos` then only what those lack. It
        also finds those that a text spells out, such as `<mask>`, except for PAD, SOS and EOS.
        """
        before, after = self.own_special_tokens if own else ([], [])
        if sos:
            before = [self.sos_id, *before]
        if eos and self.eos_id not in after:
            after = [*after, self.eos_id]
        room = max_length and max(1, max_length - len(before) - len(after))
        # A sentence often comes with each of its translations, and is tokenised only once.
        numbers: dict[str, int] = {}
        rows = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int64)
        tokenizer = self._finding_special_tokens if own else self.tokenizer
        values, offsets, is_cut = array("i"), [0], []
        for ids in self._text_ids(list(numbers), tokenizer):
            # A normaliser can leave nothing of a text, and an empty row cannot be packed.
            values.fromlist(before + ids[:room] + after or [self.unk_id])
            offsets.append(len(values))
            is_cut.append(bool(room and len(ids) > room))
        distinct = Ragged(np.asarray(values), np.array(offsets))
        return distinct.gather(rows), int(np.take(is_cut, rows).sum())

    @cached_property
    def own_special_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before a text, and after it."""
        encoding = self.tokenizer.encode("a")
        text = [place for place, number in enumerate(encoding.sequence_ids) if number is not None]
        return (encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]) if text else ([], [])

    def _text_ids(self, texts: Sequence[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
        """One at a time: a list of all would outlive collections, and so cause full ones."""
        # Unigram and word models have their markers as pieces, and would find them in a text.
        markers = {self.pad_id, self.sos_id, self.eos_id}
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            if markers.isdisjoint(ids := encoding.ids):
                yield ids
            else:
                yield self._splitting.encode(text, add_special_tokens=False).ids

    @cached_property
    def _finding_special_tokens(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer.to_str())  # it forgets `encode_special_tokens`

    @cached_property
    def _splitting(self) -> Tokenizer:
        """The tokenizer, with a word boundary after the first character of each marker."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        names = [str(tokenizer.id_to_token(n)) for n in (self.pad_id, self.sos_id, self.eos_id)]
        starts = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names)
        steps = [
            tokenizer.pre_tokenizer,
            pre_tokenizers.Split(Regex(starts), "merged_with_previous"),
        ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        return tokenizer

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        markers = (self.pad_id, self.sos_id, self.eos_id)
        tokens = [[token for token in row if token not in markers] for row in rows]
        texts = self.tokenizer.decode_batch(tokens, skip_special_tokens=False)
        return [text.strip() for text in texts]


@dataclass(frozen=True)
class TextOptions:
    """`tokenizer` is chars, words, bpe, a `tokenizer.json` or its folder, or a hub name."""

    tokenizer: str
    max_vocab_size: int
    min_frequency: int
    lowercase: bool
    max_length: int | None

    def __post_init__(self) -> None:
        require_count(least=5, max_vocab_size=self.max_vocab_size)
        require_count(least=3, max_length=self.max_length)
        require_count(min_frequency=self.min_frequency)

    def cache_key(self) -> list[Any]:
        content = self._content
        return [asdict(self), content and hashlib.blake2b(content).hexdigest()[:32]]

    def fit(self, training_texts: Iterable[str]) -> str:
        """The tokenizer's JSON."""
        if self.tokenizer in TRAINED_KINDS:
            return self._train(training_texts).to_str()
        try:
            if self._content is not None:
                return Tokenizer.from_buffer(self._content).to_str()
            return Tokenizer.from_pretrained(self.tokenizer).to_str()
        except Exception as error:  # the library raises plain Exception
            raise InputError(
                f"{Setting('tokenizer', self.tokenizer)} is not chars, words or bpe, and could "
                f"not be loaded as a file or hub name: {str(error).strip().splitlines()[0]}"
            ) from error

    @cached_property
    def _content(self) -> bytes | None:
        """The tokenizer's file, read once, so that the cache's key and its data agree."""
        path = Path(self.tokenizer).expanduser()
        files = [file for file in (path, path / "tokenizer.json") if file.is_file()]
        return files[0].read_bytes() if files and self.tokenizer not in TRAINED_KINDS else None

    def _train(self, texts: Iterable[str]) -> Tokenizer:
        settings: dict[str, Any] = {
            "vocab_size": self.max_vocab_size,
            "min_frequency": self.min_frequency,
            "special_tokens": [PAD, SOS, EOS, UNK],
            "show_progress": False,
        }
        trainer: Any
        if self.tokenizer == "bpe":
            tokenizer = Tokenizer(models.BPE())
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
            tokenizer.decoder = decoders.ByteLevel()
            alphabet = pre_tokenizers.ByteLevel.alphabet()
            trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **settings)
        else:
            tokenizer = Tokenizer(models.WordLevel(unk_token=UNK))
            trainer = trainers.WordLevelTrainer(**settings)
            if self.tokenizer == "words":
                words = pre_tokenizers.Split(Regex(WORD), "isolated")
                spaces = pre_tokenizers.Metaspace()
                tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, words])
                tokenizer.decoder = decoders.Metaspace()
            else:
                tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
                tokenizer.decoder = decoders.Fuse()
        steps: list[Any] = [normalizers.NFC()]
        if self.lowercase:
            steps.append(normalizers.Lowercase())
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.train_from_iterator(texts, trainer)
        return tokenizer


load_vocabulary = lru_cache(maxsize=1)(Vocabulary)  # parsing takes longer than encoding a chunk
