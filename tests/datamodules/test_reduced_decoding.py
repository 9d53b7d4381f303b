import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin
from torchvision.transforms import v2

import lightning_collate as lc
from lightning_collate.datamodules.mixup.dataset import draw_crop
from lightning_collate.readers.images import Region, load_region

FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
BICUBIC = v2.InterpolationMode.BICUBIC


def write_folder(folder, suffix):
    for n in range(8):
        (folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(n).integers(256, size=(3, 4, 3), dtype=np.uint8)
        image = Image.fromarray(coarse).resize([(501, 467), (131, 250)][n % 2])
        exif = Image.Exif()
        exif[274] = n + 1
        image = image.convert(["RGB", "L", "CMYK"][n % 3 if suffix == "jpg" else 0])
        image.save(folder / "ab"[n % 2] / f"{n}.{suffix}", exif=exif, quality=95, compress_level=1)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        suffix: write_folder(tmp_path_factory.mktemp("data"), suffix) for suffix in ("jpg", "png")
    }


@pytest.fixture
def drafts(monkeypatch):
    """The factor of each JPEG that is decoded."""
    factors, prepare = [], JpegImagePlugin.JpegImageFile.load_prepare

    def recording(image):
        factors.append(image.decoderconfig[0] if image.decoderconfig else 1)
        prepare(image)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_prepare", recording)
    return factors


def samples(folder, split="train", **options):
    dataset = lc.MixUpDataModule(folder, image_size=24, **options).datasets[split]
    torch.manual_seed(0)
    return torch.stack([dataset[n][0] for n in range(len(dataset))]).float()


class Custom(v2.Resize):
    pass


@pytest.mark.parametrize(
    ("transforms", "is_reduced"),
    [
        ([], True),
        ([v2.RandomResizedCrop(24), *FLIPS], True),
        ([v2.ToImage(), *FLIPS, v2.RandomResizedCrop(24, interpolation=BICUBIC)], True),
        ([v2.Compose([v2.Resize(40, max_size=50)]), v2.Pad(4), v2.RandomCrop(24)], True),
        ([v2.RandomCrop(100), v2.Resize(24)], False),
        ([v2.Resize(24, interpolation=v2.InterpolationMode.NEAREST)], False),
        ([v2.RandomResizedCrop(24, antialias=False)], False),
        ([Custom(24)], False),
    ],
)
def test_the_view_is_the_one_that_the_whole_image_gives(folders, drafts, transforms, is_reduced):
    for suffix, folder in folders.items():
        whole = samples(folder, train_transforms=transforms, reduced_decoding=False)
        drafts.clear()
        difference = (samples(folder, train_transforms=transforms) - whole).abs()
        if suffix == "jpg" and is_reduced:
            assert max(drafts) == 8 and difference.mean() < 2.5
        else:
            assert difference.max() <= 1 and difference.mean() < 0.01


def test_a_crop_is_drawn_as_torchvision_draws_it():
    crop = v2.RandomResizedCrop(8, scale=(0.3, 1), ratio=(0.5, 1.2))
    for seed, shape in enumerate([(48, 64), (500, 333), (9, 400), (400, 9), (1, 1)] * 40):
        torch.default_generator.manual_seed(seed)
        expected = *crop.make_params([torch.empty(0, *shape)]).values(), torch.rand(1)
        torch.default_generator.manual_seed(seed)
        assert (*draw_crop(shape, crop.scale, crop.ratio), torch.rand(1)) == expected


def test_only_test_images_are_decoded_whole(folders):
    for split in ("val", "test"):
        options = {"split": split, "val_fraction": 0.3, "test_fraction": 0.3}
        whole = samples(folders["jpg"], **options, reduced_decoding=False)
        assert torch.equal(samples(folders["jpg"], **options), whole) == (split == "test")


def test_a_crop_keeps_the_pixels_that_its_output_needs_and_no_more(folders):
    rng = np.random.default_rng(0)
    for _ in range(60):
        height, width = rng.integers(1, 468, 2).tolist()
        needed = tuple(rng.integers(1, 120, 2).tolist())
        region = Region(467 - height, 501 - width, height, width, needed)
        pixels, _ = load_region(folders["jpg"] / "a/0.jpg", 3, lambda _, region=region: region)
        assert (pixels.shape[:2] >= np.minimum(needed, (height, width))).all()
        assert (pixels.shape[:2] <= 2 * np.array(needed)).any() or region.reduction == 8


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
def test_passing_over_the_rows_below_a_crop_changes_no_pixel(tmp_path, monkeypatch, options):
    noise = np.random.default_rng(0).integers(256, size=(203, 131, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := tmp_path / "a.jpg", **options)
    regions = [Region(top, 3, 64, 99, (side, side)) for top in (0, 7, 33) for side in (64, 32, 8)]

    def crops(fewest):
        monkeypatch.setattr("lightning_collate.readers.images.FEWEST_SKIPPED_PIXELS", fewest)
        return [load_region(file, 3, lambda _, r=region: r)[0].tolist() for region in regions]

    assert crops(0) == crops(10**9)


@pytest.mark.parametrize("has_schema", [False, True])
def test_a_run_of_format_1_keeps_its_batches_through_every_resume(folders, has_schema):
    def make(**options):
        transforms = [v2.RandomResizedCrop(24)]
        options |= {"train_transforms": transforms, "batch_size": 2, "val_fraction": 0.3}
        return lc.MixUpDataModule(folders["jpg"], **options)

    stopped = make(reduced_decoding=False, eval_crop=False)
    batches = iter(stopped.train_dataloader())
    next(batches)
    state = stopped.state_dict() | {"format_version": 1}
    schema = state.pop("schema")
    if has_schema:
        names = ("classes", "category_ids", "channels", "median_size", "mean", "std", "size")
        state["schema"] = {name: schema[name] for name in names}
    state["data"] = {k: v for k, v in state["data"].items() if k != "reduced_decoding"}
    expected = next(batches)[0], next(iter(stopped.val_dataloader()))[0]
    for _ in range(2):
        (resumed := make()).setup()
        resumed.load_state_dict(state)
        state = resumed.state_dict()
        loaders = resumed.train_dataloader(), resumed.val_dataloader()
        found = [next(iter(loader))[0] for loader in loaders]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_new_run_cannot_change_how_it_decodes(folders):
    datamodule = lc.MixUpDataModule(folders["jpg"], batch_size=2)
    next(iter(datamodule.train_dataloader()))
    other = lc.MixUpDataModule(folders["jpg"], batch_size=2, reduced_decoding=False)
    with pytest.raises(lc.InputError, match="reduced_decoding changed from True to False"):
        other.load_state_dict(datamodule.state_dict())
