"""How texts, sentence pairs and numeric series lie in a store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_collate.errors import InputError
from lightning_collate.readers.records import LabelledSeries, LabelledText, Notes, Pair
from lightning_collate.storage.flat import Store, StoreWriter
from lightning_collate.storage.prepare import (
    Codec,
    Schema,
    chunks,
    progress,
    spread,
    text_identity,
)
from lightning_collate.storage.vocabulary import TextOptions, Vocabulary

MOST_ROWS_TO_FIT = 500_000


class TextCodec(Codec):
    """Each side is kept twice: as `<side>.text`, and as token ids under `<side>`."""

    sides: dict[str, dict[str, bool]] = {"input": {}}  # side -> its markers

    def __init__(self, options: TextOptions) -> None:
        self.options = options

    def settings(self) -> Any:
        return self.options.cache_key()

    def input_bytes(self, record: LabelledText | Pair) -> bytes:
        return text_identity(record[0])

    def write(self, writer: StoreWriter, records: list[Any]) -> None:
        for number, side in enumerate(self.sides):
            writer.append_texts(f"{side}.text", [record[number] for record in records])

    def fit(self, store: Store, training_rows: np.ndarray) -> Schema:
        rows = spread(training_rows, MOST_ROWS_TO_FIT)
        columns = [store.ragged(f"{side}.text") for side in self.sides]
        return {"tokenizer": self.options.fit(each.text(row) for each in columns for row in rows)}

    def encode(self, writer: StoreWriter, schema: Schema, notes: Notes) -> None:
        if "tokenizer" not in schema:
            raise InputError("the checkpoint was trained on numeric series, and this is text")
        vocabulary, limit = Vocabulary(schema["tokenizer"]), self.options.max_length
        for side, markers in self.sides.items():
            texts, cut = writer.texts(f"{side}.text"), 0
            for chunk in chunks(progress(texts, f"Tokenising the {side}s"), self.chunk_rows):
                ids, cut_here = vocabulary.encode(chunk, max_length=limit, **markers)
                writer.append_chained(side, ids.values, ids.lengths)
                cut += cut_here
            if cut:
                notes.tell(f"cut {cut} {side}(s) to max_length={limit}")


class PairCodec(TextCodec):
    sides = {"input": {"sos": True, "eos": True}, "target": {"eos": True}}

    def target_bytes(self, record: Pair) -> bytes:
        return record.target.encode("utf-8", "surrogatepass")

    def labels(self, record: Pair) -> Sequence[str]:
        return ()

    def strata(self, store: Store) -> None:
        return None


class SeriesCodec(Codec):
    """Channels are standardised by the training split; a missing value becomes the mean."""

    chunk_rows = 256

    def __init__(self, max_length: int | None) -> None:
        self.max_length = max_length
        self._channels: int | None = None

    def settings(self) -> Any:
        return self.max_length

    def input_bytes(self, record: LabelledSeries) -> bytes:
        return record.values.tobytes()

    def write(self, writer: StoreWriter, records: list[LabelledSeries]) -> None:
        for values, _, where in records:
            self._channels = self._channels or values.shape[1]
            if values.shape[1] != self._channels:
                raise InputError(
                    f"{where}: {values.shape[1]} channels, where earlier series have "
                    f"{self._channels}"
                )
        writer.append_rows("raw", [record.values for record in records])

    def fit(self, store: Store, training_rows: np.ndarray) -> Schema:
        raw = store.ragged("raw")
        most = max(1, 10**7 * len(raw) // raw.values.size)
        values = raw.gather(np.array(spread(training_rows, most))).values
        known = np.ma.masked_invalid(values.astype(np.float64))
        mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
        return {"mean": mean.tolist(), "std": np.where(std > 0, std, 1).tolist()}

    def encode(self, writer: StoreWriter, schema: Schema, notes: Notes) -> None:
        raw = writer.written().ragged("raw")
        if len(schema.get("mean", ())) != self._channels:
            trained_on = f"{len(schema['mean'])} channels" if "mean" in schema else "text"
            raise InputError(
                f"the checkpoint was trained on {trained_on}, and these series have "
                f"{self._channels} channel(s)"
            )
        missing = 0
        for rows in chunks(range(len(raw)), self.chunk_rows):
            series = [
                (raw[row][: self.max_length] - schema["mean"]) / schema["std"] for row in rows
            ]
            missing += sum(int(np.isnan(values).sum()) for values in series)
            writer.append_rows("input", [np.nan_to_num(v).astype(np.float32) for v in series])
        if missing:
            notes.tell(f"filled {missing} missing value(s) with their channel's training mean")
        if self.max_length and (cut := (np.diff(raw.offsets) > self.max_length).sum()):
            notes.tell(f"cut {cut} series to max_length={self.max_length}")
