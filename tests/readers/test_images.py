import numpy as np
import pytest
from PIL import Image, ImageOps
from readers.reading import read, rows, write

from lightning_collate.errors import InputError
from lightning_collate.readers.images import check_images, load_image, read_frame
from lightning_collate.readers.labelled_images import open_images
from lightning_collate.readers.records import Notes
from lightning_collate.readers.torchvision_sets import open_torchvision


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (3, 2), 90), "png", [90, 90, 90]),
        (Image.new("1", (3, 2), 1), "png", [255, 255, 255]),
        (Image.new("RGB", (3, 2), "red").quantize(), "gif", [255, 0, 0]),
        (Image.new("CMYK", (3, 2), (0, 255, 255, 0)), "tif", [255, 0, 0]),
        (Image.new("RGBA", (3, 2), (9, 8, 7, 255)), "png", [9, 8, 7]),
        (Image.new("RGBA", (3, 2), (9, 8, 7, 0)), "png", [255, 255, 255]),
        (Image.new("I;16", (3, 2), 100 * 257), "png", [100, 100, 100]),
        (Image.new("F", (3, 2), 0.2), "tif", [51, 51, 51]),
    ],
)
def test_every_mode_becomes_8_bit(tmp_path, image, suffix, colour):
    image.save(path := tmp_path / f"a.{suffix}")
    pixels = load_image(path)
    assert (pixels.dtype, pixels.flags.writeable) == (np.uint8, True)
    assert pixels.tolist() == [[colour] * 3] * 2
    assert load_image(path, 1).shape == (2, 3, 1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as stored:
        upright = ImageOps.exif_transpose(stored)
    np.testing.assert_array_equal(load_image(path), upright)
    [frame] = check_images([path], decode=False)
    assert frame.result().displayed == upright.size == ((16, 24) if orientation > 4 else (24, 16))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_truncated_file_is_named_or_skipped(tmp_path, suffix):
    write(tmp_path, {f"a/good.{suffix}": (64, 64), f"b/cut.{suffix}": (64, 64)})
    cut = tmp_path / f"b/cut.{suffix}"
    cut.write_bytes(cut.read_bytes()[:-400])
    with pytest.raises(InputError, match=f"cut.{suffix}.*skip_corrupt=True"):
        read(open_images, tmp_path)
    splits, notes = read(open_images, tmp_path, skip_corrupt=True)
    assert [record.label for record in splits["train"]] == ["a"]
    assert notes.places == {"corrupt or missing file": [str(cut)]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("x/y/cat/1.png x/y/dog/old/2.PNG x/y/.cache/3.png", {"train": ["cat", "dog"]}),
        ("car/1.png train/1.png __MACOSX/car/1.png loose.png", {"train": ["car", "train"]}),
        ("Train/a/1.png Train/b/1.png Valid/b/1.png", {"train": ["a", "b"], "val": ["b"]}),
        ("train/train/a/1.png test/test/1.png val/images/1.png", {"train": ["a"]}),
        ("train/a/1.png test/1.png", {"train": ["a"]}),
        ("test/a/1.png", {"test": ["a"]}),
    ],
)
def test_class_folder_layouts(tmp_path, names, expected):
    splits, _ = read(open_images, write(tmp_path, dict.fromkeys(names.split(), (4, 4))))
    assert {split: [r.label for r in records] for split, records in splits.items()} == expected


@pytest.mark.parametrize("names", ["1.png 2.png", "train/1.png test/1.png"])
def test_images_without_class_folders_are_refused(tmp_path, names):
    with pytest.raises(InputError, match="no class folders"):
        read(open_images, write(tmp_path, dict.fromkeys(names.split(), (4, 4))))


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x / 255, lambda x: x.transpose(0, 3, 1, 2), lambda x: x.astype(int)],
)
def test_npz_images_in_any_layout_and_scale(tmp_path, convert):
    x = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    np.savez(tmp_path / "a.npz", images=convert(x), labels=[[1], [0]], classes=["no", "yes"])
    images, labels = zip(*rows(open_images, tmp_path), strict=True)
    np.testing.assert_array_equal(np.stack(images), x, strict=True)
    assert labels == ("yes", "no")


def test_standardised_pixels_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((1, 5, 5), -1.5), y=[0])
    with pytest.raises(InputError, match="runs from -1.5"):
        read(open_images, tmp_path)


def test_torchvision_without_splits(tmp_path):
    source = open_torchvision("FakeData", tmp_path, {"size": 3, "image_size": (3, 8, 6)})
    assert [r.image.shape for r in source.splits["train"](Notes())] == [(8, 6, 3)] * 3


def test_torchvision_with_a_train_flag(tmp_path):
    for prefix, count in (("train", 2), ("t10k", 1)):
        images = np.array([0x803, count, 28, 28], ">i4").tobytes() + bytes(784 * count)
        labels = np.array([0x801, count], ">i4").tobytes() + bytes([1] * count)
        files = {f"{prefix}-images-idx3-ubyte": images, f"{prefix}-labels-idx1-ubyte": labels}
        write(tmp_path / "FashionMNIST/raw", files)
    source = open_torchvision("FashionMNIST", tmp_path, {"download": False})
    found = {k: [(r.image.shape, r.label) for r in v(Notes())] for k, v in source.splits.items()}
    assert found == {"train": [((28, 28, 1), "Trouser")] * 2, "test": [((28, 28, 1), "Trouser")]}


def test_torchvision_downloads_only_when_read_and_explains_a_failure(tmp_path, monkeypatch):
    def offline(dataset):
        raise OSError(f"no network for {dataset.split}")

    monkeypatch.setattr("torchvision.datasets.SVHN.download", offline)
    source = open_torchvision("svhn", tmp_path, {})
    with pytest.raises(InputError, match="could not download.*no network for test"):
        source.splits["test"](Notes())
    with pytest.raises(InputError, match="no data set 'Cifar11'"):
        open_torchvision("Cifar11", tmp_path, {})


@pytest.mark.parametrize(
    "options",
    [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}],
    ids=str,
)
def test_set_up_decodes_no_sound_file_and_misses_no_cut_one(tmp_path, monkeypatch, options):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8))
    image.save(file := tmp_path / "a", **options)
    content = file.read_bytes()
    with monkeypatch.context() as undecodable:
        undecodable.delattr("PIL.ImageFile.ImageFile.load_prepare")
        for trailer in (b"", b"a phone's own data"):
            file.write_bytes(content + trailer)
            assert read_frame(file) == (48, 40, 1)
    middle = len(content) // 2
    damaged = [content[:end] for end in range(0, len(content) - 40, 97)]
    damaged += [content[:middle] + b"\xff\xc0\xff\xff" + content[middle + 4 :]]
    for each in damaged:
        file.write_bytes(each)
        with pytest.raises(InputError, match="/a is not a readable image"):
            read_frame(file)
