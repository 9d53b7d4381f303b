"""The streams of Hugging Face datasets, litData and WebDataset, from disk, HTTP and S3."""

import gzip
import warnings
from itertools import islice
from pathlib import Path

import pyarrow
import pytest
from processes import on_ranks
from pyarrow import parquet
from stores import flaky_server, s3_bucket
from streamed import (
    contents,
    hugging_face,
    ids_of,
    lit_data,
    sample_of,
    stored,
    streaming,
    web_dataset,
    write_chunks,
    write_json_lines,
    write_tars,
)

from lightning_collate import InputError, files
from lightning_collate.loading.steps import Shard

datasets, litdata, webdataset = map(pytest.importorskip, ["datasets", "litdata", "webdataset"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(shard\\(s\\) for|skips forward|filler batches)")

COUNT, SHARDS = 120, 3
EVERY_ID = list(range(COUNT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("streams"))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(datasets.config, "STREAMING_READ_RETRY_INTERVAL", 0)


def written(folder):
    write_json_lines(folder, COUNT, SHARDS), write_tars(folder, COUNT, SHARDS)
    (folder / "chunks").mkdir()
    write_chunks(folder / "chunks", COUNT, SHARDS)
    return folder


def parts(place, suffix):
    return [f"{place}/part-{number}.{suffix}" for number in range(SHARDS)]


def unchanged(batch):
    return batch


KINDS = {
    "datasets": lambda place: hugging_face(parts(place, "jsonl")),
    "datasets, mapped": lambda place: KINDS["datasets"](place).map(
        unchanged, batched=True, batch_size=7
    ),
    "datasets, shuffled": lambda place: KINDS["datasets"](place).shuffle(seed=1, buffer_size=10),
    "litdata": lambda place: lit_data(f"{place}/chunks"),
    "webdataset": lambda place: web_dataset(parts(place, "tar")).shuffle(10),
}
WITH_STATE = ("datasets", "datasets, mapped", "litdata")


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_is_whole_and_reshuffled_and_goes_on_exactly(folder, kind):
    def loader():
        return streaming(KINDS[kind](folder), steps_per_epoch=20).train_dataloader()

    first, batches, states = loader(), [], []
    for batch in (batch for _ in range(3) for batch in first):
        batches.append(batch)
        states.append(stored(first.state_dict()))
    assert sorted(ids_of(batches[:30])) == sorted(ids_of(batches[30:])) == EVERY_ID
    assert set(ids_of(batches[:12])) != set(ids_of(batches[30:42]))
    assert first.plan.sources[0].uses_state == (kind in WITH_STATE)
    state = states[8]
    for number in range(9, 57, 8):  # each from the state of the run that went on before it
        first.load_state_dict(state)
        with warnings.catch_warnings(action="ignore"):
            again = list(islice((batch for _ in range(2) for batch in first), 8))
        assert list(map(contents, again)) == list(map(contents, batches[number : number + 8]))
        state = stored(first.state_dict())


def read_on_ranks(folder):
    import torch.distributed as dist
    from datasets.distributed import split_dataset_by_node

    dist.init_process_group("gloo")
    warnings.simplefilter("ignore")
    rank, whole = dist.get_rank(), KINDS["datasets"](folder)
    streams = [KINDS[kind](folder) for kind in ("datasets", "litdata", "webdataset")]
    streams += [split_dataset_by_node(whole, rank, 2), whole.shard(2, rank), whole.take(COUNT)]
    streams += [web_dataset(parts(folder, "tar"), nodesplitter=webdataset.split_by_node)]
    found = []
    for number, stream in enumerate(streams):
        loader = streaming(None, stream, num_workers=2 * (number < 3)).val_dataloader()
        found.append(ids_of(batch for batch in loader if not loader.batch_info.is_filler))
    with pytest.raises(InputError, match="ranks differ in .*the shuffle seed"):
        next(iter(streaming(whole.shuffle(seed=rank), steps_per_epoch=1).train_dataloader()))
    return found


def test_ranks_and_workers_read_disjoint_parts_and_nothing_is_sharded_twice(folder):
    first, second = on_ranks(2, read_on_ranks, folder).succeeded().results
    for own, others in zip(first, second, strict=True):
        assert own and others and sorted(own + others) == EVERY_ID


def test_steps_that_count_samples_see_the_whole_stream(folder):
    shuffled = KINDS["datasets, shuffled"](folder)
    datamodule = streaming(shuffled.skip(20), shuffled.take(20), steps_per_epoch=50)
    held_out, trained = ids_of(datamodule.val_dataloader()), ids_of(datamodule.train_dataloader())
    assert sorted(held_out) == sorted(row["id"] for row in shuffled.take(20))
    assert sorted(trained) == sorted(2 * list(set(EVERY_ID) - set(held_out)))
    sliced = KINDS["webdataset"](folder).slice(50)
    assert sorted(ids_of(streaming(sliced).train_dataloader())) == EVERY_ID[:50]


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_an_interleaving_has_the_same_samples_for_any_number_of_readers(strategy):
    def rows(*files):
        def generate(files):
            return (sample_of(n) for file in files for n in file)

        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"files": list(files)})

    sources = [rows(range(2), range(2, 12)), rows(range(12, 22), range(22, 25))]
    mixed, ids = datasets.interleave_datasets(sources, stopping_strategy=strategy), []
    for rank in range(2):
        loader = streaming(None, mixed).val_dataloader()
        loader.plan.shard = Shard(rank, 2)
        with pytest.warns(UserWarning, match="give its sources to a Mixture"):
            ids += ids_of(loader)
    assert sorted(ids) == sorted(row["id"] for row in mixed)


@pytest.mark.skipif(
    not hasattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN"), reason="it has no pause"
)
def test_shuffled_parquet_does_not_pause_after_each_shard(tmp_path, monkeypatch):
    file, pauses, at_exit = str(tmp_path / "a.parquet"), [], []
    parquet.write_table(pyarrow.Table.from_pylist(list(map(sample_of, range(30)))), file)
    rows = datasets.load_dataset("parquet", data_files=file, split="train", streaming=True)
    monkeypatch.setattr("time.sleep", pauses.append)
    monkeypatch.setattr("atexit.register", at_exit.append)
    assert sorted(ids_of(streaming(rows.shuffle(seed=1)).train_dataloader())) == list(range(30))
    assert not pauses
    at_exit[-1]()
    list(rows.shuffle(seed=1))
    assert pauses == [datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN] * 2


def test_a_webdatasets_splitter_of_ones_own_is_set_aside(folder):
    stream = web_dataset(parts(folder, "tar"), nodesplitter=lambda urls: islice(urls, 1, None, 2))
    assert sorted(ids_of(streaming(stream).train_dataloader())) == EVERY_ID


def test_a_webdataset_pipeline_counts_what_its_handler_lets_go(folder, caplog):
    def fussy(sample):
        return sample["json"] if sample["json"]["id"] % 40 != 39 else 1 / 0

    pipeline = webdataset.DataPipeline(
        webdataset.ResampledShards(parts(folder, "tar")),
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(10),
        webdataset.decode(),
        webdataset.map(fussy, handler=webdataset.ignore_and_continue),
    )
    with pytest.warns(UserWarning) as said:
        assert len(set(ids_of(streaming(pipeline).train_dataloader()))) == COUNT - 3
    assert "resampled" in str(said[0].message)
    assert "3 sample(s) left out by a handler of ZeroDivisionError" in caplog.text
    with pytest.raises(InputError, match="leave .batched"):
        streaming(KINDS["webdataset"](folder).batched(2)).train_dataloader()


@pytest.mark.parametrize(
    ("kind", "name", "size"),
    [
        ("datasets", "part-1.jsonl", 1000),
        ("litdata", "chunks/chunk-0-1.bin", 500),
        ("webdataset", "part-1.tar", 20 * 1024),  # between two members, which tarfile accepts
        ("webdataset", "part-1.tar", 20 * 1024 + 520),
        ("webdataset", "part-1.tar", "gzip"),
    ],
)
def test_a_truncated_shard_is_an_error_that_names_it(tmp_path, kind, name, size):
    file = written(tmp_path) / name
    whole = file.read_bytes()
    file.write_bytes(gzip.compress(whole)[:-200] if size == "gzip" else whole[:size])
    with pytest.raises(InputError, match=Path(name).name):
        list(streaming(KINDS[kind](tmp_path), num_workers=1).train_dataloader())


@pytest.mark.parametrize("kind", ["datasets", "webdataset"])
def test_a_dropped_connection_and_a_503_are_tried_again(folder, kind):
    expected = list(map(contents, streaming(KINDS[kind](folder)).train_dataloader()))
    with flaky_server(folder) as (url, faults):
        # WebDataset's own curl command would wait for two seconds.
        place = url if kind == "datasets" else f"pipe:curl -sf --noproxy '*' {url}"
        loader = streaming(KINDS[kind](place)).train_dataloader()
        faults += [503, "drop", None, "drop", None, None, 503]
        assert list(map(contents, loader)) == expected
        assert len(faults) < 3
        faults += [503] * 100
        with pytest.raises(InputError, match=r"part-\d.* could not be read in 4 tries"):
            list(loader)


def test_streams_from_s3_with_workers(folder, tmp_path, monkeypatch):
    with s3_bucket() as system:
        # moto has no TLS, and litData has no option for that.
        options = getattr(litdata.streaming.downloader, "_OBSTORE_CLIENT_OPTIONS", {})
        monkeypatch.setitem(options, "allow_http", True)
        system.put(f"{folder}/", "corpus", recursive=True)
        chunks = lit_data("s3://corpus/chunks", cache_dir=str(tmp_path / "a"))
        for stream in (chunks, KINDS["datasets"]("s3://corpus")):
            loader = streaming(stream, num_workers=2).train_dataloader()
            assert sorted(ids_of(loader)) == EVERY_ID
            loader.close()

        system.pipe(cut := "corpus/chunks/chunk-0-0.bin", system.cat(cut)[:500])
        with monkeypatch.context() as patch, pytest.raises(InputError, match="chunk-0-0.bin"):
            patch.setattr(litdata.streaming.item_loader, "_MAX_WAIT_TIME", 0.2)
            chunks = lit_data("s3://corpus/chunks", cache_dir=str(tmp_path / "b"))
            list(streaming(chunks).train_dataloader())

        with flaky_server(folder) as (url, faults), monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", url)
            chunks = lit_data("s3://chunks", cache_dir=str(tmp_path / "c"))
            faults += [503, "drop", None, "drop"]
            assert sorted(ids_of(streaming(chunks).train_dataloader())) == EVERY_ID
            assert not faults


def test_a_map_that_drops_samples_in_each_shard_gets_a_warning(folder):
    stream = hugging_face(parts(folder, "jsonl"))
    with pytest.warns(UserWarning, match="each of the 3 shards"):
        streaming(stream.map(dict, batched=True, batch_size=7, drop_last_batch=True)).setup()
