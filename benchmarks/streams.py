"""Streams of Tatoeba and GSM8K, copied 1, 10 and 100 times: `python -m benchmarks.streams`.

The texts are shuffled and tokenised once, and written as 8 shards in each library's format. A copy
is a link to a shard. Everything is read from local files with no workers, so that the source is as
fast as it gets and our share of the time is at its largest.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import random
import statistics
import tarfile
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

import lightning_collate as lc
from benchmarks.data import GSM8K, TATOEBA, find
from benchmarks.scale import measured

os.environ |= {"HF_DATASETS_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
os.environ["TOKENIZERS_PARALLELISM"] = "false"

SHARDS, COPIES, BATCH_SIZE = 8, (1, 10, 100), 32
TIMED_SAMPLES = 2**14  # a default window


class Corpus:
    """One data set's texts and token ids, and the files that hold them."""

    def __init__(self, name: str, texts: list[dict[str, str]], row_length: int, folder: Path):
        self.name, self.folder = name, folder / name
        self.folder.mkdir()
        random.Random(0).shuffle(texts)
        self.texts, self.sides = texts, list(texts[0])
        self.tokenizer = _tokenizer(text for row in texts[:5000] for text in row.values())
        columns = self.tokenize({side: [row[side] for row in texts] for side in self.sides})
        self.table = pa.table(columns)
        # A row closes when either side is full, so the sides' lengths follow their tokens.
        tokens = [sum(map(len, column)) for column in columns.values()]
        self.row_length = [round(row_length * count / max(tokens)) for count in tokens]
        for number, rows in enumerate(np.array_split(np.arange(len(texts)), SHARDS)):
            pq.write_table(self.table.take(rows), self.folder / f"{number}.parquet", 2048)

    def tokenize(self, batch: dict[str, list[str]]) -> dict[str, Any]:
        return {side: self.tokenizer(batch[side])["input_ids"] for side in self.sides}

    def copied(self, copies: int) -> Any:
        files = [self.folder / f"copy-{n}.parquet" for n in range(copies * SHARDS)]
        for number, file in enumerate(files):
            if not file.exists():
                file.hardlink_to(self.folder / f"{number % SHARDS}.parquet")
        return _hugging_face("parquet", files)

    def sources(self) -> dict[str, Any]:
        """The same samples, a window of them at most, in each library."""
        from litdata import StreamingDataset
        from litdata.streaming import Cache
        from webdataset import WebDataset

        folder, table = self.folder, self.table.slice(0, TIMED_SAMPLES)
        pq.write_table(table, folder / "timed.parquet", 2048)
        lines = (json.dumps(row) + "\n" for row in self.texts[:TIMED_SAMPLES])
        (folder / "timed.jsonl").write_text("".join(lines))
        (folder / "chunks").mkdir()
        cache = Cache(str(folder / "chunks"), chunk_size=2048)
        with tarfile.open(folder / "timed.tar", "w") as tar:
            for number, row in enumerate(table.to_pylist()):
                cache[number] = {side: np.array(ids, np.int64) for side, ids in row.items()}
                member, data = tarfile.TarInfo(f"{number}.json"), json.dumps(row).encode()
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        cache.done()
        cache.merge()
        texts = _hugging_face("json", [folder / "timed.jsonl"])
        tars = WebDataset(str(folder / "timed.tar"), shardshuffle=False)
        return {
            "datasets, texts tokenised by `map`": texts.map(self.tokenize, batched=True),
            "datasets, ids in Parquet": _hugging_face("parquet", [folder / "timed.parquet"]),
            "litData": StreamingDataset(str(folder / "chunks")),
            "WebDataset": tars.decode().to_tuple("json").map(itemgetter(0)),
        }

    def loader(self, stream: Any, **options: Any) -> Any:
        """Its batches have what those of transformers' collators have."""
        fields: dict[str, Any] = {"input_ids": {"mask": "attention_mask"}}
        fields |= {"labels": {"value": -100}} if "labels" in self.sides else {}
        if "row_length" in options:
            fields["input_ids"]["positions"] = "position_ids"
        options = options if "max_tokens" in options else {"batch_size": BATCH_SIZE} | options
        return lc.CollateDataModule.from_datasets(
            stream, collate_fn=lc.Collator(fields), sizes=self.sides, **options
        ).train_dataloader()

    def peer(self, stream: Any) -> Any:
        from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

        kind = DataCollatorForSeq2Seq if "labels" in self.sides else DataCollatorWithPadding
        return DataLoader(stream, BATCH_SIZE, collate_fn=kind(self.tokenizer))


def padding(corpus: Corpus) -> str:
    def padded_share(**options: Any) -> float:
        real = cells = 0
        for batch in corpus.loader(corpus.copied(1), **options):
            real += int(batch["attention_mask"].sum())
            real += int((batch["labels"] != -100).sum()) if "labels" in batch else 0
            cells += sum(batch[side].numel() for side in corpus.sides)
        return 1 - real / cells

    shares = [padded_share(), padded_share(max_tokens=4096)]
    fill = 1 - padded_share(row_length=corpus.row_length, batch_size=8)
    rows = " + ".join(map(str, corpus.row_length))
    return f"| {corpus.name} | {shares[0]:.1%} | {shares[1]:.1%} | {fill:.1%} of {rows} |"


def speed(corpus: Corpus, name: str, stream: Any, rounds: int) -> str:
    walked = [stream, corpus.loader(stream), corpus.peer(stream)]
    times = [[_cpu_seconds(each) for each in walked] for _ in range(rounds)]
    # Totals: our window causes a full garbage collection in some rounds, which a median would hide.
    alone, ours, peer = np.sum(times, axis=0)
    rate = min(len(corpus.texts), TIMED_SAMPLES) * rounds / ours
    return f"| {corpus.name} | {name} | {rate:,.0f} | {alone / ours:.2f}x | {peer / ours:.2f}x |"


def scale(corpus: Corpus, copies: int) -> str:
    stream = corpus.copied(copies)
    next(iter(corpus.loader(stream.take(BATCH_SIZE))))  # the imports

    def loader() -> Any:
        return corpus.loader(stream, steps_per_epoch=10**9)

    def start() -> float:
        began = time.perf_counter()
        next(batches := iter(loader()))
        seconds = time.perf_counter() - began
        _walk(islice(batches, 2 * TIMED_SAMPLES // BATCH_SIZE))
        return seconds

    def resume(share: float) -> float:
        state = _state_at(loader(), share * copies * SHARDS, len(corpus.texts) / SHARDS)
        return statistics.median(first_batch_from(state) for _ in range(3))

    def first_batch_from(state: dict[str, Any]) -> float:
        began, resumed = time.perf_counter(), loader()
        resumed.load_state_dict(state)
        next(iter(resumed))
        return time.perf_counter() - began

    first, _, memory = measured(start)
    cells = [f"{first:.2f} s", f"{memory:.0f} MB", f"{resume(0.1):.2f} s", f"{resume(0.9):.2f} s"]
    return f"| {corpus.name} | {copies}x | {' | '.join(cells)} |"


def _state_at(loader: Any, shards: float, samples_a_shard: float) -> dict[str, Any]:
    """The state that far into the first pass. Reading starts two shards before, to save hours."""
    next(iter(loader))
    state, first = loader.state_dict(), max(0, int(shards) - 2)
    _, [mark], taken = state["stream"]["place"]["ranks"]["0"]
    mark["cursors"][0]["part"], mark["check"], taken[0] = first, None, 0
    loader.load_state_dict(state)
    _walk(islice(loader, 1 + int((shards - first) * samples_a_shard) // BATCH_SIZE))
    return loader.state_dict()


def _corpora(folder: Path) -> list[Corpus]:
    tatoeba, gsm8k = find(TATOEBA), find(GSM8K)
    if tatoeba is None or gsm8k is None:
        raise SystemExit("This benchmark needs Tatoeba and GSM8K: see docs/results.md")
    lines = zipfile.ZipFile(tatoeba).read("fra.txt").decode().strip().split("\n")
    pairs = [dict(zip(("input_ids", "labels"), n.split("\t"), strict=True)) for n in lines]
    rows = map(json.loads, gsm8k.read_text().splitlines())
    problems = [{"input_ids": f"{row['question']}\n{row['answer']}"} for row in rows]
    return [Corpus("Tatoeba", pairs, 128, folder), Corpus("GSM8K", problems, 1024, folder)]


def _tokenizer(texts: Iterable[str]) -> Any:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, 8000, special_tokens=["<pad>"], show_progress=False)
    tokenizer = Tokenizer.from_str(trained.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def _hugging_face(kind: str, files: list[Path]) -> Any:
    from datasets import disable_progress_bars, load_dataset

    disable_progress_bars()
    return load_dataset(kind, data_files=list(map(str, files)), split="train", streaming=True)


def _walk(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def _cpu_seconds(items: Iterable[Any]) -> float:
    began = time.process_time()
    _walk(items)
    return time.process_time() - began


def _in_a_process(function: Callable[..., str], *arguments: Any) -> None:
    """So that memory which an earlier measurement has freed is not used again."""
    with multiprocessing.get_context("spawn").Pool(1, _quieten) as pool:
        print(pool.apply(function, arguments), flush=True)


def _quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["scale", "padding", "speed"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    _quieten()
    with tempfile.TemporaryDirectory() as folder:
        corpora = _corpora(Path(folder))
        if "scale" in options.tables:
            print("| Data | Copies | First batch | Memory added | Resume at 10% | Resume at 90% |")
            print("|---|--:|--:|--:|--:|--:|", flush=True)
            for corpus in corpora:
                for copies in COPIES:
                    _in_a_process(scale, corpus, copies)
        if "padding" in options.tables:
            print(f"\n| Data | Padding, `batch_size={BATCH_SIZE}` | `max_tokens=4096` | Row fill |")
            print("|---|--:|--:|--:|", *map(padding, corpora), sep="\n", flush=True)
        if "speed" in options.tables:
            print("\n| Data | Source | Samples a second | Of the source alone | Of a DataLoader |")
            print("|---|---|--:|--:|--:|")
            for corpus in corpora:
                for name, stream in corpus.sources().items():
                    print(speed(corpus, name, stream, options.rounds), flush=True)


if __name__ == "__main__":
    main()
