import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from lightning_collate import InputError, MixUpDataModule, RNNDataModule, files
from lightning_collate.storage import cache


@pytest.fixture
def table(tmp_path):
    (tmp_path / "data").mkdir()
    file = tmp_path / "data/a.csv"
    file.write_text("text,label\n" + "".join(f"word {n},{'ab'[n % 2]}\n" for n in range(20)))
    return file


def load(table, **options):
    datamodule = RNNDataModule(table, cache_dir=table.parents[1] / "cache", **options)
    samples = [(x.tolist(), y.item()) for x, y in datamodule.datasets["train"]]
    return datamodule.prepared_data.store.folder, samples


def test_the_key_follows_content_and_settings_not_timestamps(table):
    folder, _ = load(table)
    os.utime(table, (1, 1))
    assert load(table, batch_size=3, seed=9)[0] == folder
    assert len({folder, load(table, tokenizer="chars")[0], load(table, split_seed=1)[0]}) == 3
    table.write_text(table.read_text().replace("word 7", "ward 7"))
    os.utime(table, (1, 1))
    assert load(table)[0] != folder
    assert list(table.parent.iterdir()) == [table]


@pytest.mark.parametrize("always_hashed", [0, cache.ALWAYS_HASHED_BYTES])
@pytest.mark.parametrize("name", ["input.bin", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_cache_is_rebuilt(table, monkeypatch, always_hashed, name, damage):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", always_hashed)
    folder, samples = load(table)
    content = bytearray((folder / name).read_bytes())
    content[8] ^= 1
    (folder / name).unlink()
    if damage != "remove":
        (folder / name).write_bytes(content if damage == "flip" else content[:9])
        os.utime(folder / name, (1, 1))
    assert load(table) == (folder, samples)


def test_a_remembered_digest_gives_way_to_an_edit(table, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(files, "TIMESTAMP_TICK_NS", -(10**9))
    first = cache.content_digest([table], table.parents[1])
    with monkeypatch.context() as unreadable:
        unreadable.delattr(cache, "file_digest")
        assert cache.content_digest([table], table.parents[1]) == first
    table.write_text(table.read_text() + "more,a\n")
    assert cache.content_digest([table], table.parents[1]) != first


def test_jobs_that_start_together_build_once_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    builds = []

    def build(writer):
        writer.append("x", np.arange(5))
        builds.append(1)
        if len(builds) == 1:
            raise OSError(28, "No space left on device")
        return {}

    with pytest.raises(InputError, match="No space left.*cache_dir"):
        cache.open_or_build(tmp_path, "key", build)
    assert not list(tmp_path.rglob("*.bin"))
    with ThreadPoolExecutor(6) as pool:
        stores = list(pool.map(lambda _: cache.open_or_build(tmp_path, "key", build)[0], range(6)))
    assert len(builds) == 2 and all(store.array("x").sum() == 10 for store in stores)
    monkeypatch.setattr(cache, "CACHE_FORMAT", cache.CACHE_FORMAT + 1)
    assert cache.open_or_build(tmp_path, "key", build)[0].folder != stores[0].folder


def test_an_unchanged_image_folder_is_not_listed_again_and_every_change_is_seen(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "TIMESTAMP_TICK_NS", -(10**9))
    for n in range(12):
        (folder := tmp_path / "xy"[n // 6] / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), n).save(folder / f"{n}.bmp")
    (tmp_path / "y/a/.hidden").touch()
    (tmp_path / "y/stray.bin").touch()

    def start(**options):
        options |= {"cache_dir": tmp_path / "cache", "val_fraction": 0, "test_fraction": 0}
        datamodule = MixUpDataModule([tmp_path / "x", tmp_path / "y"], **options)
        data = datamodule.prepared_data
        shades = sorted(int(image.max()) for image, _ in datamodule.splits["train"].raw)
        return shades, data.training_digest, data.notes, datamodule.classes

    first = start()
    assert sum(map(len, first[2]["unused"].values())) == 2
    with monkeypatch.context() as unlisted:
        unlisted.delattr("lightning_collate.readers.layout.walk")
        assert start() == first
    assert start(split_seed=1) == first  # prepared anew, from a folder that was not yet listed

    status = (file := tmp_path / "y/b/7.bmp").stat()
    Image.new("L", (4, 4), 77).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start()[1] != first[1]
    file.rename(tmp_path / "y/b/.7.bmp")
    assert len(start()[0]) == 11
    (tmp_path / "y/c").symlink_to(tmp_path / "y/a")
    assert start()[3] == ["a", "b", "c"]


def test_a_dataset_of_paths_is_read_anew_once_its_files_have_moved(tmp_path):
    (tmp_path / "old").mkdir()
    for n in range(2):
        Image.new("L", (4, 4), n).save(tmp_path / f"old/{n}.png")
    for name in ("old", "new"):
        (tmp_path / "old").rename(tmp_path / name)
        rows = [(tmp_path / name / f"{n}.png", n) for n in range(2)]
        dataset = MixUpDataModule(train_dataset=rows, val_dataset=rows).splits["val"].raw
        assert [int(image.max()) for image, _ in dataset] == [0, 1]
