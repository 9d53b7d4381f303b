import logging
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from processes import on_ranks
from torchvision.transforms import v2

import lightning_collate as lc
from lightning_collate.datamodules.images import decoding
from lightning_collate.datamodules.images.buffers import recycled
from lightning_collate.readers.images import load_shrunk


def smooth_image(seed, size):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def folder(tmp_path):
    for n in range(12):
        (inner := tmp_path / "data" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        size = [(96, 64), (50, 131), (12, 9)][n % 3]
        smooth_image(n, size).save(inner / f"{n}.{'png' if n > 8 else 'jpg'}")
    return tmp_path / "data"


def stored(folder, **options):
    options = {"store_size": 16, "image_size": 8, "cache_dir": folder.parent / "cache"} | options
    return lc.MixUpDataModule(folder, **options)


def stores(folder):
    return sorted(file.parent for file in folder.parent.glob("cache/images/*/manifest.json"))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_shrunk_image_is_the_whole_upright_image_resized(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    smooth_image(0, (203, 129)).save(file := tmp_path / f"a.{suffix}", exif=exif, quality=95)
    with Image.open(file) as image:
        size = (16, 25) if orientation == 6 else (25, 16)
        expected = np.array(ImageOps.exif_transpose(image).resize(size), int)
    assert abs(load_shrunk(file, "", 3, 16) - expected).mean() < 1.5


def test_the_store_gives_the_batches_that_the_files_would_and_reads_none(folder, caplog):
    transforms = {"train_transforms": [v2.RandomResizedCrop(8), v2.RandomErasing(1, inplace=True)]}
    unstored = stored(folder, **transforms).datasets["train"]
    assert not stores(folder)
    with caplog.at_level(logging.INFO):
        (datamodule := stored(folder, **transforms, num_workers=1)).setup("fit")
    assert "store_size=16 needs 0.0 MB" in caplog.text and "for 12 images" in caplog.text
    shapes = {tuple(image.shape) for image, _ in datamodule.splits["train"].raw}
    assert shapes == {(3, 16, 24), (3, 42, 16), (3, 9, 12)}

    def samples(dataset):
        torch.manual_seed(0)
        return [dataset[n] for n in range(len(dataset))]

    expected, _ = samples(unstored), datamodule.data_schema
    shutil.rmtree(folder)
    for _ in range(2):  # a transform that works in place leaves the store as it was
        torch.testing.assert_close(samples(datamodule.datasets["train"]), expected, rtol=0, atol=0)
    assert len([*datamodule.train_dataloader(), *datamodule.val_dataloader()]) == 2


def test_jobs_share_one_store_until_a_file_changes(folder, monkeypatch):
    builds, build = [], decoding._build
    monkeypatch.setattr(decoding, "_build", lambda *a, **k: builds.append(1) or build(*a, **k))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda fold: stored(folder, folds=3, fold=fold).setup("fit"), range(3)))
    assert len(builds) == len(stores(folder)) == 1

    status = (file := folder / "a/10.png").stat()
    Image.new("RGB", (50, 131), "red").save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    (datamodule := stored(folder)).setup("fit")
    images = [image for split in datamodule.splits.values() for image, _ in split.raw]
    assert len(builds) == 2 and sum(bool(image[0].min() == 255) for image in images) == 1


def test_a_file_that_changes_before_it_is_stored_is_refused(folder):
    (datamodule := stored(folder)).prepare_data()
    smooth_image(99, (96, 64)).save(folder / "a/0.jpg")
    with pytest.raises(lc.InputError, match="0.jpg has changed"):
        datamodule.setup("fit")
    assert not stores(folder)


def test_a_store_that_does_not_fit_is_refused_before_anything_is_decoded(folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.delattr(decoding, "as_pixels")
    with pytest.raises(lc.InputError, match="store_size=16 needs .* 1.0 MB is free.*cache_dir"):
        stored(folder).setup("fit")


def _build_and_die(folder):
    append = decoding.StoreWriter.append

    def append_and_die(writer, name, values):
        append(writer, name, values)
        if name == "pixels" and writer.folder.parents[1].name == "images":
            os.kill(os.getpid(), signal.SIGKILL)

    decoding.StoreWriter.append = append_and_die
    stored(folder).setup("fit")


def test_a_killed_build_is_not_read_and_its_remains_are_removed(folder):
    on_ranks(1, _build_and_die, folder)
    [remains] = folder.parent.glob("cache/images/.*/*/pixels.bin")
    assert not stores(folder)
    (datamodule := stored(folder)).setup("fit")
    assert not remains.exists() and len(stores(folder)) == 1
    assert len(list(datamodule.splits["train"].raw)) == len(datamodule.datasets["train"])


def test_store_size_is_refused_where_it_would_do_nothing_or_change_a_run(folder):
    with pytest.raises(lc.InputError, match="store_size needs images that we read"):
        lc.MixUpDataModule(train_dataset=[(torch.rand(3, 4, 4), 0)] * 4, store_size=2).setup()
    next(iter((datamodule := stored(folder, batch_size=2)).train_dataloader()))
    with pytest.raises(lc.InputError, match="store_size changed from 16 to 12"):
        stored(folder, batch_size=2, store_size=12).load_state_dict(datamodule.state_dict())


def test_a_batchs_memory_is_used_again_only_when_no_view_of_it_is_left():
    shape = (7, 333_333)
    view = recycled(shape, np.float32)[0].numpy()[:5]
    address = view.ctypes.data
    other = recycled(shape, np.float32)
    assert other.data_ptr() != address
    del view
    assert address in [each.data_ptr() for each in [recycled(shape, np.float32) for _ in range(3)]]


@pytest.mark.parametrize("store_size", [None, 16])
def test_damage_that_only_decoding_shows_is_named_and_can_be_skipped(
    folder, monkeypatch, store_size
):
    monkeypatch.setattr("lightning_collate.datamodules.mixup.statistics.MOST_IMAGES", 1)
    content = bytearray((file := folder / "b/7.jpg").read_bytes())
    table = content.index(b"\xff\xc4") + 5
    content[table : table + 3] = [3, 1, 2]  # three Huffman codes of one bit
    file.write_bytes(content)
    options = {"store_size": store_size, "val_fraction": 0, "test_fraction": 0}
    (datamodule := stored(folder, **options)).prepare_data()
    with pytest.raises(lc.InputError, match="7.jpg is not a readable.*skip_corrupt=True"):
        list(datamodule.train_dataloader())
    [(images, _)] = stored(folder, **options, skip_corrupt=True).train_dataloader()
    assert len(images) == 11
