"""`streaming=True`: the stream's samples, against those of the cache."""

import gzip
import json
import logging
import pickle
from collections import Counter
from itertools import islice

import pyarrow
import pytest
from pyarrow import parquet
from stores import flaky_server

import lightning_collate as lc
from lightning_collate.datamodules.streaming import HELD_OUT
from lightning_collate.loading.streams.stream import Visit
from lightning_collate.readers.tables import sharded

ROWS = [
    {
        "text": f"é {n} " + "la " * (n % 23),
        "output": f"{n}",
        "label": "abc"[n % 3],
        "more": {"a": n},
    }
    for n in range(300)
]
TASKS = {
    "lm": (lc.LanguageModelDataModule, {"text_column": "text", "row_length": 16}),
    "seq2seq": (lc.Seq2SeqDataModule, {"source": "text", "target": "output", "max_length": 20}),
    "rnn": (lc.RNNDataModule, {}),
    "several": (lc.RNNDataModule, {"multi_label": True, "data_checks": "warn"}),
}
NO_SPLITS = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(sharded, "FEWEST_PART_BYTES", 700)


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=40)
        return file
    data = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows).encode("utf-8-sig")
    packers = {".gz": gzip.compress, ".zst": lambda d: pyarrow.compress(d, "zstd", asbytes=True)}
    file.write_bytes(packers.get(file.suffix, bytes)(data))
    return file


def make(task, path, **options):
    kind, own = TASKS[task]
    return kind(path, max_vocab_size=270, **own | options)


def plain(sample):
    return [field.tolist() for field in (sample.values() if isinstance(sample, dict) else sample)]


def one_pass(stream):
    samples, counts = [], Counter()
    for shard in range(count := stream.shard_count(1)):
        records = stream.open(Visit(shard, count), None).records
        while block := list(islice(records, 50)):
            samples += map(plain, stream.encode(block, counts)[0])
    return samples, +counts


def stream_of(path, task="rnn", **options):
    return make(task, path, streaming=True, **options).load_datasets()["train"]


@pytest.mark.parametrize(
    ("task", "suffix"),
    [("lm", "jsonl"), ("seq2seq", "jsonl.gz"), ("rnn", "parquet"), ("several", "jsonl.zst")],
)
def test_a_stream_gives_the_samples_and_splits_of_the_cache_and_writes_nothing(
    tmp_path, task, suffix
):
    rows = [*ROWS[:150], ROWS[0] | {"text": " "}, *ROWS[150:]]
    for number in range(3):
        write(tmp_path / f"data/part-{number}.{suffix}", rows[number * 101 :][:101])
    options = {"cache_dir": tmp_path / "cache"}
    streamed = make(task, tmp_path / "data", streaming=True, **options).load_datasets()
    samples, counts = one_pass(pickle.loads(pickle.dumps(streamed["train"])))
    assert not (tmp_path / "cache").exists()
    cached = make(task, tmp_path / "data", **options).datasets
    assert samples == [plain(cached["train"][n]) for n in range(len(cached["train"]))]
    for split in ("val", "test"):
        assert list(map(plain, streamed[split])) == list(map(plain, cached[split]))
    assert counts[HELD_OUT] == 60 and sum(n for why, n in counts.items() if "blank" in why) == 1


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_a_part_goes_on_from_any_state_and_every_row_is_in_one_part(tmp_path, suffix):
    stream = stream_of(write(tmp_path / f"a.{suffix}", ROWS[:90]))
    visits = [Visit(n, stream.shard_count(1)) for n in range(stream.shard_count(1))]
    assert (len(visits) > 2) == (suffix != "jsonl.gz")
    texts = []
    for visit in visits:
        whole, opened = list(stream.open(visit, None).records), stream.open(visit, None)
        for number, (row, _) in enumerate(opened.records, 1):
            assert list(stream.open(visit, opened.state()).records) == whole[number:]
            texts.append((row if suffix == "parquet" else json.loads(row))["text"])
    assert texts == [row["text"] for row in ROWS[:90]]


def test_the_head_is_bounded_and_spread_and_its_held_out_rows_are_never_trained_on(
    tmp_path, caplog
):
    rows = sorted(ROWS * 2, key=lambda row: row["label"])
    data = make("seq2seq", write(tmp_path / "a.jsonl", rows), streaming=True, head_rows=100)
    datasets = data.load_datasets()
    assert "a head of 100 rows" in caplog.text and "checks see no more" in caplog.text
    held = [plain(sample) for split in ("val", "test") for sample in datasets[split]]
    samples, counts = one_pass(datasets["train"])
    assert 15 < len(held) < 25 and not any(sample in held for sample in samples)
    assert len(samples) + counts[HELD_OUT] == len(rows)
    assert stream_of(tmp_path / "a.jsonl", head_rows=100).head.schema["classes"] == ["a", "b", "c"]


def test_a_class_that_the_head_lacked_stops_the_run_unless_it_was_stated(tmp_path):
    file = write(tmp_path / "a.jsonl", [*ROWS, ROWS[0] | {"label": "rare"}])
    with pytest.raises(lc.InputError, match=r"a.jsonl:301: the class 'rare' .*class_names"):
        one_pass(stream_of(file, head_rows=20, **NO_SPLITS))
    stream = stream_of(file, head_rows=20, class_names=["rare", "c"], **NO_SPLITS)
    assert [label for _, label in one_pass(stream)[0][-4:]] == [2, 3, 1, 0]


def test_names_give_the_splits_and_other_files_and_shared_inputs_are_reported(tmp_path, caplog):
    write(tmp_path / "train-00000-of-00003.jsonl", ROWS[:100])
    write(tmp_path / "train-00001-of-00003.jsonl", ROWS[100:200])
    write(tmp_path / "valid.parquet", ROWS[198:230])
    write(tmp_path / "test.jsonl", [{"text": "no label"}])
    (tmp_path / "notes.csv").write_text("a,b")
    with pytest.raises(lc.InputError, match="only 2 of 3 shards"):
        stream_of(tmp_path)
    datasets = make("rnn", tmp_path, streaming=True, data_checks="warn").load_datasets()
    samples, counts = one_pass(datasets["train"])
    assert (len(samples), len(datasets["val"]), list(counts.values())) == (198, 32, [2])
    for told in ("only 2 of 3 shards", "notes.csv: it is not JSON", "test.jsonl: it has no labels"):
        assert told in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
def test_a_shard_that_is_cut_short_changed_or_of_other_columns_is_named(tmp_path, suffix):
    write(tmp_path / f"0.{suffix}", ROWS)
    second = write(tmp_path / f"1.{suffix}", ROWS)
    stream = stream_of(tmp_path, head_rows=50)
    second.write_bytes(second.read_bytes()[:-9])
    with pytest.raises(lc.InputError, match=f"{second.name} has changed"):
        one_pass(stream)
    with pytest.raises(lc.InputError, match=rf"{second.name}(:300:| is cut short| is not a read)"):
        one_pass(stream_of(tmp_path, head_rows=50))
    write(second, [{"content": "a", "label": "b"}])
    with pytest.raises(lc.InputError, match=f"{second.name} lacks .* 'text'"):
        stream_of(tmp_path)


def test_an_empty_shard_is_named(tmp_path, caplog):
    write(tmp_path / "0.jsonl", ROWS[:30])
    (tmp_path / "1.jsonl").touch()
    assert len(one_pass(stream_of(tmp_path, **NO_SPLITS))[0]) == 30
    assert "1 shard(s) have 0 bytes" in caplog.text and "1.jsonl" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_a_failing_server_loses_no_row(tmp_path, suffix, monkeypatch, caplog):
    monkeypatch.setattr("lightning_collate.files.RETRY_SECONDS", [0] * 4)
    file = write(tmp_path / f"a.{suffix}", ROWS[:80])
    with flaky_server(tmp_path) as (url, faults), caplog.at_level(logging.WARNING):
        faults += [None, "drop", 503] * 100
        assert one_pass(stream_of(f"{url}/{file.name}")) == one_pass(stream_of(file))
    assert "again" in caplog.text


def test_a_temperature_over_streams_follows_their_estimated_sizes(tmp_path):
    rows = [{"text": f"{n:04}", "label": n % 2} for n in range(1600)]
    counts = {"a.jsonl": 100, "b.jsonl.gz": 400, "c.parquet": 1600}
    sources = {name: write(tmp_path / name, rows[:count]) for name, count in counts.items()}
    mixture = stream_of({"sources": sources, "temperature": 2}, head_rows=60, **NO_SPLITS)
    assert mixture.shares() == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.01)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("folds needs all the data", {"folds": 3}),
        ("balance_classes needs", {"balance_classes": True}),
        ("a.jsonl is both training and val data", {"val_path": "a.jsonl", "head_rows": 4}),
        ("utf-16 text", {"encoding": "utf-16"}),
        ("format='csv' is not one of jsonl, parquet", {"format": "csv"}),
        ("reads JSON Lines and Parquet, .*a.csv", {"path": "a.csv"}),
        ("JSON array cannot be streamed", {"path": "b.json"}),
        ("lone CR cannot be streamed", {"path": "c.json"}),
        (r"not named like the shards .*\*\*/\*.jsonl", {"path": "."}),
    ],
)
def test_what_cannot_be_streamed_is_refused_by_name(tmp_path, monkeypatch, message, options):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "a.jsonl", "other.jsonl"):
        write(tmp_path / name, ROWS[:9])
    (tmp_path / "b.json").write_text(json.dumps(ROWS[:9]))
    (tmp_path / "c.json").write_text("\r".join(map(json.dumps, ROWS[:9])))
    with pytest.raises(lc.InputError, match=message):
        stream_of(**{"path": "a.jsonl"} | options)
