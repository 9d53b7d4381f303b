"""Text, prompts with completions, or chats -> the batch of a transformers causal model."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from attrs import field
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_collate.core.arrays import moved_with_source
from lightning_collate.datamodules.generated_texts import write_questions
from lightning_collate.datamodules.lm import collators, model_checks
from lightning_collate.datamodules.lm.chat import ChatWriter
from lightning_collate.datamodules.lm.collators import IGNORED, Pieces, Prompts
from lightning_collate.datamodules.lm.encoding import (
    RecordEncoder,
    has_calls,
    kind_of,
    longest_answers,
    refuse_unread_chats,
    texts_in,
    usual_separator,
)
from lightning_collate.datamodules.lm.template import template_of
from lightning_collate.datamodules.lm.tokenizer import (
    build_own_tokenizer,
    build_tokenizer,
    fit_tokenizer,
    own_config,
    template_text,
    tokenizer_key,
    with_markers,
)
from lightning_collate.datamodules.options import defaults_of
from lightning_collate.datamodules.sample_values import read_each
from lightning_collate.datamodules.streaming import HEAD_ROWS, StreamOptions, stream_options
from lightning_collate.datamodules.subclassing import with_options
from lightning_collate.datamodules.task import TaskDataModule
from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.extras import import_transformers
from lightning_collate.loading.identity import UNSHOWN
from lightning_collate.readers.lm_data import UNITS, open_lm_data, read_prompts
from lightning_collate.readers.records import LmOptions, Notes, Record, Source
from lightning_collate.storage.cache import json_digest
from lightning_collate.storage.prepare import spread
from lightning_collate.storage.prepared import PreparedData, Schema
from lightning_collate.training.fsdp import within_forward

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

USUAL_MAX_LENGTH = 2048
USUAL_VOCAB_SIZE = 8000
MOST_RECORDS_TO_FIT = 20_000
CHARACTERS_A_TOKEN = 16  # of a part of a long file: so a part fills about four rows
OWN_CONFIG, ANSWER_LENGTH = "tokenizer_config", "answer_length"  # No batch depends on these.
LONGEST_WORD = re.compile(r"\S{2000}")  # Training BPE takes time by the square of a word's length.
KINDS_NEEDED = {  # an option has an effect only on these kinds of data
    "separator": {"pair"},
    "chat_template": {"chat"},
    "as_chat": {"chat"},
    "documents": {"text"},
    "prompt_column": {"pair", "chat"},
    "completion_column": {"pair", "chat"},
    "messages_column": {"chat"},
}


@with_options(without=["cost"])
class LanguageModelDataModule(TaskDataModule):
    """Batches for a transformers causal model, to be called as `model(**batch)`; 4 rows by default.

    It reads plain text, prompts with completions, and chat messages. Only answers count for the
    loss; of plain text, every token does. A batch is a dict of `input_ids`, `position_ids` and
    unshifted `labels`, int64 `(rows, row_length)` each, `use_cache=False`, and the offsets and
    longest length that FlashAttention takes. Padded batches have an `attention_mask` in place of
    positions and offsets. Those to predict on hold left-padded prompts.

    Args:
        tokenizer: A hub name, a folder, or a transformers tokenizer. With `None`, a byte-level BPE
            is trained on the data. `text_tokenizer` gives the one in use.
        row_length: Samples share rows of this length, and documents are split to fit one. `None`
            gives each sample a padded row, as does a model that is not proved to keep them apart.
        max_length: A longer pair or chat is cut at its end, or left out if no answer fits; both
            are counted. By default 2,048 or `row_length`, whichever is more, but no more than the
            tokenizer says that its model takes.
        max_vocab_size: Of a tokenizer that we train.
        chat_template: In place of the tokenizer's: `plain`, a Jinja template, or its file.
        as_chat: Write a prompt and its completion as two messages, with the chat template.
        separator: Between a prompt and its completion. By default a line end, unless most of the
            training pairs have white space there.
        documents: What one document is in a text file.
        text_column: A column's name or number, where it is not recognised.
        prompt_column: The same for the prompt. Several are joined with a blank line.
        completion_column: The same for the completion.
        messages_column: The same for the list of messages.
        preferred: Of preference data, learn the chosen or well-rated answers alone. `False` learns
            the rated ones whatever their rating. By default such data is refused.
        adapt_data: `False` hands each chat to the template as the file has it, adds no stop token
            for it, and splits a long sample wherever it must, even from its prompt.
        delimiter: Of a table, where it is not recognised.
        header: Whether a table has one, where that is not recognised.
        streaming: Train on JSON Lines or Parquet shards where they lie, with no local copy.
        head_rows: With `streaming`, the rows that are read first, to fit to and to hold out from.

    Raises:
        InputError: Without the transformers extra; for data that cannot be read; and before the
            first step, for a step that calls its model so that the samples of a row see each other.

    Examples:
        >>> rows = [{"prompt": "ab", "completion": "c"}, {"prompt": "d", "completion": "e"}]
        >>> datamodule = LanguageModelDataModule(
        ...     rows, row_length=12, max_vocab_size=258, val_fraction=0, test_fraction=0
        ... )
        >>> batch = datamodule.make_collator("train")(list(datamodule.datasets["train"]))
        >>> batch["position_ids"].tolist()
        [[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 0]]
        >>> datamodule.text_tokenizer.decode(batch["labels"][batch["labels"] != -100])
        'c</s>e</s>'
    """

    default_batch_size = 4
    _completed_keys = (OWN_CONFIG, ANSWER_LENGTH)

    tokenizer: Any = None
    row_length: int | None = 512
    max_length: int | None = None
    max_vocab_size: int = USUAL_VOCAB_SIZE
    chat_template: str | None = None
    as_chat: bool = False
    separator: str | None = None
    documents: Literal["file", "paragraph", "line"] = "file"
    text_column: str | int | None = None
    prompt_column: str | int | Sequence[str | int] | None = None
    completion_column: str | int | None = None
    messages_column: str | None = None
    preferred: bool | None = None
    adapt_data: bool | None = None
    delimiter: str | None = None
    header: bool | None = None
    streaming: bool = False
    head_rows: int = HEAD_ROWS

    _text_tokenizer: Any = field(default=None, init=False)
    _pads_instead: bool = field(default=False, init=False)
    _checked_model: int | None = field(default=None, init=False)
    _watched_stages: set[Any] = field(factory=set, init=False)
    _watch: model_checks.CallWatch | None = field(default=None, init=False)

    def _check_options(self) -> None:
        super()._check_options()
        import_transformers()
        require_count(2, row_length=self.row_length, max_length=self.max_length)
        require_count(258, max_vocab_size=self.max_vocab_size)
        if self.documents not in UNITS:
            raise InputError(f"documents must be one of {', '.join(UNITS)}, not {self.documents!r}")
        pair = self.completion_column if self.prompt_column is None else self.prompt_column
        if [self.text_column, pair, self.messages_column].count(None) < 2:
            raise InputError("give text_column, or prompt and completion, or messages_column")
        if self.as_chat and self.separator is not None:
            raise InputError("separator has no effect with as_chat: the chat template writes that")
        if self.tokenizer is not None and self.max_vocab_size != USUAL_VOCAB_SIZE:
            warnings.warn("max_vocab_size has no effect on a given tokenizer", stacklevel=2)

    @property
    def _streaming(self) -> StreamOptions | None:
        return stream_options(self)

    @property
    def text_tokenizer(self) -> Any:
        """The transformers tokenizer that encodes the data, with its chat template."""
        if self._text_tokenizer is None:  # a copy, which the user may change
            schema = self.data_schema
            self._text_tokenizer = build_own_tokenizer(schema["tokenizer"], schema.get(OWN_CONFIG))
        return self._text_tokenizer

    @property
    def data_info(self) -> dict[str, Any]:
        """`vocab_size`, `pad_id`, `max_length`, and the `stop_ids` that end an answer."""
        names = ("vocab_size", "pad_id", "stop_ids")
        facts = {name: self.data_schema[name] for name in names}
        return facts | {"max_length": self._max_length(self.data_schema)}

    @property
    def answer_length(self) -> int | None:
        """Tokens that leave room for the longest training answer; `None` for plain text."""
        return self.data_schema.get(ANSWER_LENGTH)

    def check_model(self, model: nn.Module) -> None:
        """Refuse a model that has another tokenizer, too short a context, or may leak within a row.

        A Trainer needs no call, and gives such a model padded rows. In a loop of your own, call it
        before the first step.

        Args:
            model: A transformers model, a module that holds one, or any module whose
                `forward(input_ids, position_ids)` gives `(rows, row_length, *)`.
        """
        self._require_fitting(model)
        if self.row_length_of("train"):
            self._refuse(model_checks.doubt_about_rows(model, self.data_schema["vocab_size"]))

    def _require_fitting(self, model: nn.Module) -> None:
        self._checked_model, is_trained = id(model), self.data_schema["tokenizer"]["is_trained"]
        longest = max(int(self.sizes_of(split).max()) for split in self.datasets)
        if self._shards and self._prepared:  # the sizes of a stream are those of its first samples
            head = Pieces(self._prepared.store, "train")
            longest = max(longest, int(self.sample_sizes(head, "train").max()))
        for network in model_checks.causal_models(model):
            model_checks.require_own_tokenizer(
                network, self.text_tokenizer, is_trained, self._on_fault
            )
            model_checks.require_room(network, longest)
            if self._shards and not self._shards.is_head_whole:
                model_checks.require_room(network, self._longest_possible, "of a stream may have")

    def _refuse(self, doubt: model_checks.Doubt | None) -> None:
        if doubt:
            fault = f"{doubt.reason}: set {Setting('row_length', None)} to pad instead"
            if doubt.is_leak:
                raise InputError(fault)
            self._on_fault(fault)

    def _loader(self, name: str) -> Any:
        """Under a Trainer, the model decides whether samples share rows."""
        trainer = self.trainer
        is_running = trainer is not None and trainer.state.status == "running"
        if (
            trainer
            and is_running
            and name != "predict"
            and self._checked_model != id(model := trainer.lightning_module)
        ):
            self._watched_stages.clear()
            self._require_fitting(model)
            probe = partial(model_checks.doubt_about_rows, model, self.data_schema["vocab_size"])
            doubt = within_forward(trainer, probe) if self.row_length_of("train") else None
            is_insisted = self.data_checks == "warn" and not (doubt and doubt.is_leak)
            if is_insisted or (self._stored_plan or {}).get("row_length"):
                self._refuse(doubt)
            elif doubt:
                self._pads_instead = True
                rank_zero_only(log.info)("Data: each sample has a padded row, as %s", doubt.reason)
        return super()._loader(name)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._pads_instead = state_dict.get("pads_instead", False)
        super().load_state_dict(state_dict)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"pads_instead": True} if self._pads_instead else {})

    def on_batch_loaded(self, batch: Any) -> None:
        if self._watch:
            self._watch.stop()
        if "labels" not in batch or "attention_mask" in batch:
            return
        if self.trainer is None or self.trainer.state.status != "running":
            if self._checked_model is None:
                self._checked_model = 0
                warnings.warn(
                    "some models let the samples of a shared row see each other: call "
                    "datamodule.check_model(model) before the first step",
                    stacklevel=2,
                )
            return
        model, stage = self.trainer.lightning_module, self.trainer.state.stage
        if self._checked_model != id(model):  # This loader was made before the run.
            self._watched_stages.clear()
            within_forward(self.trainer, partial(self.check_model, model))
        if stage not in self._watched_stages:
            self._watched_stages.add(stage)
            self._watch = model_checks.CallWatch(model, batch)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        move = partial(move_data_to_device, device=device)  # Attention reads lengths on the host.
        moved = apply_to_collection(batch, Tensor, moved_with_source, move=move)
        return self._watch.watched(moved) if self._watch else moved

    def teardown(self, stage: str) -> None:
        if self._watch:
            self._watch.stop()
        self._watch = None
        super().teardown(stage)

    @property
    def _read_options(self) -> LmOptions:
        columns: Any = {"source": self.prompt_column, "target": self.completion_column}
        return LmOptions(
            **vars(super()._read_options) | columns,
            messages_column=self.messages_column,
            preferred=self.preferred,
            adapts=self.adapt_data is not False,
            documents=self.documents,
            part_characters=CHARACTERS_A_TOKEN * (self.row_length or self.max_length or 512),
        )

    def cache_key(self) -> dict[str, Any]:
        names = ("row_length", "max_length", "max_vocab_size", "as_chat", "separator")
        key = {name: getattr(self, name) for name in names}
        key |= {"tokenizer": tokenizer_key(self.tokenizer), "chat_template": self.chat_template}
        with suppress(InputError):  # a checkpoint holds its template, and needs the file no more
            key["chat_template"] = template_text(self.chat_template)
        return super().cache_key() | key

    def write_sample(self, folder: Path) -> Path:
        return write_questions(folder)

    def read_records(self, path: Path, notes: Notes) -> Source[Any]:
        return open_lm_data(path, self._read_options)

    def read_inputs(self, inputs: Path | list[Any], notes: Notes) -> Iterable[Record]:
        return read_prompts(inputs, self._read_options, notes)

    def record_labels(self, record: Record) -> None:
        return None

    def fit_schema(self, records: Sequence[Record]) -> Schema:
        some = spread(records, MOST_RECORDS_TO_FIT)
        kinds = [kind for kind, _ in Counter(kind_of(r, self.as_chat) for r in some).most_common()]
        for option, needed in KINDS_NEEDED.items():
            is_set = getattr(self, option) != defaults_of(type(self))[option]
            if is_set and not needed & {*kinds}:
                raise InputError(
                    f"{option} has no effect: the data is read as {' and '.join(kinds)}"
                )
        if self.text_column is None:
            refuse_unread_chats(some)
        adapts, texts = self.adapt_data is not False, texts_in(some)
        if adapts:
            texts = (LONGEST_WORD.sub(_in_short_words, text) for text in texts)
        described = fit_tokenizer(self.tokenizer, texts, self.max_vocab_size, self.chat_template)
        tokenizer, stops = build_tokenizer(described), []
        if "chat" in kinds and tokenizer.chat_template:
            template = template_of(tokenizer, adapts)
            if adapts and described["is_trained"] and template.stop is None:
                tokenizer = build_tokenizer(
                    described := with_markers(described, template.markers())
                )
            # A stream's calls may come after its head.
            may_call = adapts and bool(self.streaming or has_calls(records))
            stops = ChatWriter(template_of(tokenizer, adapts)).stop_tokens(may_call)
        answers = tokenizer.backend_tokenizer.encode_batch(longest_answers(some))
        longest = max(map(len, answers), default=0)
        return {
            "tokenizer": described,
            "kinds": kinds,
            "as_chat": self.as_chat,
            "separator": usual_separator(some) if self.separator is None else self.separator,
            "vocab_size": max(tokenizer.get_vocab().values()) + 1,
            "pad_id": tokenizer.convert_tokens_to_ids(tokenizer.pad_token or tokenizer.eos_token),
            "stop_ids": tokenizer.convert_tokens_to_ids(
                list(dict.fromkeys([tokenizer.eos_token, *stops]))
            ),
            OWN_CONFIG: own_config(self.tokenizer),
            ANSWER_LENGTH: longest + max(16, longest // 4) if longest else None,
        }

    def _fix_schema(self, schema: Schema) -> None:
        stored = schema["tokenizer"]
        differs = {
            "separator": self.separator not in (None, schema["separator"]),
            "as_chat": self.as_chat and not schema["as_chat"],
            "tokenizer": self.tokenizer is not None and stored["is_trained"],
        }
        with suppress(InputError):  # the file may be gone
            template = template_text(self.chat_template)
            differs["chat_template"] = template not in (None, stored["chat_template"])
        for option in filter(differs.__getitem__, differs):
            warnings.warn(f"{option} has no effect: the checkpoint's is used", stacklevel=2)
        super()._fix_schema(schema)

    def _unload(self) -> None:
        self._text_tokenizer = None
        super()._unload()

    def encode_records(self, records: list[Record], schema: Schema, notes: Notes) -> dict[str, Any]:
        if "pair" in schema["kinds"]:
            notes.tell(f"a prompt and its completion are joined by {schema['separator']!r}")
            if schema["tokenizer"]["chat_template"] and not schema["tokenizer"]["is_trained"]:
                notes.tell("the tokenizer has a chat template, which as_chat=true would use")
        longest = self._max_length(schema)
        document_length = min(self.row_length or longest, longest)
        encoder = RecordEncoder(schema, document_length, longest, self.adapt_data is not False)
        return encoder.columns(records, notes)

    def infer_schema(self, datasets: Mapping[str, Any]) -> Schema:
        raise InputError(
            "a ready Dataset must hold (prompt, completion) pairs or Records. Give a list of "
            "dicts, such as {'text': ...} or {'messages': [...]}, as path"
        )

    def make_dataset(self, data: PreparedData, split: str) -> Any:
        if split != "predict":
            pieces = Pieces(data.store, split, _answer_stop(data.schema))
            if not (len(pieces) or self.streaming):
                raise InputError(
                    f"no {split} prompt leaves room for its answer: raise {Setting('max_length')}"
                )
            return pieces
        prompts = Prompts(data.store, split, longest := self._max_length(data.schema))
        if cut := np.count_nonzero(prompts.starts):
            log.warning(
                "Data: %d prompt(s) fill max_length=%d, and keep only their end", cut, longest
            )
        return prompts

    def make_collator(self, split: str) -> Callable[[Any], Any]:
        pad_id = self.data_schema["pad_id"]
        if split == "predict":
            return partial(collators.left_padded_prompts, pad_id=pad_id)
        if self._pads_instead:
            return partial(collators.padded_with_positions, pad_id=pad_id)
        if self.row_length:
            return partial(collators.in_shared_rows, row_length=self.row_length, pad_id=pad_id)
        rounding: Any = {"multiple": self.pad_multiple, "widths": self.pad_widths}
        return partial(collators.padded, pad_id=pad_id, **rounding)

    def row_length_of(self, split: str) -> int | None:
        # An answer grows at its row's end.
        return None if split == "predict" or self._pads_instead else self.row_length

    def sample_sizes(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, Pieces):
            return dataset.table[:, 1] - dataset.table[:, 0]
        return read_each(dataset, lambda sample: len(sample["input_ids"]))

    def sample_loss_counts(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, Pieces):
            return dataset.table[:, 2]
        return read_each(dataset, lambda sample: int((sample["labels"][1:] != IGNORED).sum()))

    def data_identity(self) -> dict[str, Any]:
        used = {key: v for key, v in self.data_schema.items() if key not in self._completed_keys}
        tokens = UNSHOWN + json_digest(used)
        return super().data_identity() | {"the tokenizer, template or separator": tokens}

    def texts_of(self, column: str, split: str, indices: Sequence[int]) -> list[str] | None:
        if isinstance(dataset := self._split(split).dataset, Pieces):
            indices = dataset.table[list(indices), 3].tolist()
        return super().texts_of(column, split, indices)

    def decode_predictions(self, predictions: Sequence[Any]) -> list[str]:
        """Generated ids -> text, without the token that ends it."""
        stops = self.data_schema["stop_ids"]
        rows = [np.asarray(prediction).tolist() for prediction in predictions]
        return [self._decoded([token for token in row if token not in stops]) for row in rows]

    def prediction_facts(self, prediction: Any) -> dict[str, Any]:
        """An answer that ends with no stop token was `cut`."""
        ends = {*self.data_schema["stop_ids"], *self.text_tokenizer.all_special_ids}
        is_ended = len(prediction) and int(prediction[-1]) in ends
        return {} if is_ended or self.data_schema["kinds"][0] == "text" else {"cut": True}

    def describe_sample(self, split: str, index: int) -> tuple[str, Any]:
        sample = self._split(split).dataset[index]
        prompt, answer = np.split(sample["input_ids"], [collators.prompt_length(sample)])
        # A chat's own text starts with the template's preamble, which says nothing of the sample.
        is_chat = self.data_schema["kinds"][0] == "chat"
        asked = self.texts_of("input.text", split, [index]) if is_chat else None
        return asked[0] if asked else self._decoded(prompt.tolist()), self._decoded(answer.tolist())

    def data_facts(self) -> dict[str, Any]:
        from lightning_collate.datamodules.lm.inspection import first_row, row_lines

        tables = {s: d.table for s, d in self.datasets.items() if isinstance(d, Pieces)}
        tokens = {split: int((t[:, 1] - t[:, 0]).sum()) for split, t in tables.items()}
        counted = {split: int(table[:, 2].sum()) for split, table in tables.items()}
        facts = super().data_facts() | {"tokens": tokens, "counted_tokens": counted}
        totals = ", ".join(f"{split} {counted[split]:,} of {tokens[split]:,}" for split in tables)
        shown = [*facts.get("shown", ()), f"Tokens that count for the loss: {totals}"]
        if "train" in self.datasets:
            row = first_row(self._first_batch(), self.text_tokenizer)
            return facts | {"first_row": row, "shown": shown + row_lines(row)}
        return facts | {"shown": shown}

    def draw_samples(self, figure: "Figure") -> None:
        from lightning_collate.datamodules.lm.inspection import draw_batch

        draw_batch(figure, self._first_batch(), self.sizes_of("train").ravel())

    def _first_batch(self) -> dict[str, Any]:
        dataset = self._split("train").samples
        indices = next(iter(self.make_plan("train")))
        return self.make_collator("train")([dataset[index] for index in indices])

    @property
    def _longest_possible(self) -> int:
        longest, is_text = self._max_length(self.data_schema), self.data_schema["kinds"] == ["text"]
        return min(longest, self.row_length or longest) if is_text else longest

    def _max_length(self, schema: Schema) -> int:
        usual = max(USUAL_MAX_LENGTH, self.row_length or 0)
        return self.max_length or min(usual, schema["tokenizer"]["context"] or usual)

    def _decoded(self, ids: list[int]) -> str:
        text = self.text_tokenizer.decode(ids, skip_special_tokens=True)
        return text if self.data_schema["kinds"][0] == "text" else text.strip()


def _in_short_words(word: re.Match[str]) -> str:
    return " ".join(word[0][start : start + 50] for start in range(0, len(word[0]), 50)) + " "


def _answer_stop(schema: Schema) -> int | None:
    if "chat" not in schema["kinds"]:
        return None
    tokenizer = build_tokenizer(schema["tokenizer"])
    stop = template_of(tokenizer, True).stop
    return (
        tokenizer.convert_tokens_to_ids(stop.token)
        if stop and stop.token != stop.in_history
        else None
    )
