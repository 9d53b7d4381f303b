import numpy as np
import pytest
import torch
from lightning import LightningModule
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from toys import make_trainer

import lightning_collate as lc

IMAGE = torch.randint(256, (3, 40, 80), generator=torch.Generator().manual_seed(0)).byte()
ROWS = {"train_dataset": [(IMAGE, 0), (IMAGE, 1)], "val_dataset": [(IMAGE, 0)]}
SQUASH, CENTRE = [v2.Resize((16, 16))], [v2.Resize(16), v2.CenterCrop(16)]


def evaluated(datamodule):
    return datamodule.datasets["val"][0][0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("training", "options", "expected"),
    [
        ([v2.RandomResizedCrop(16)], {}, CENTRE),
        (v1.Compose([v1.ColorJitter(0.1), v1.RandomResizedCrop(16)]), {}, CENTRE),
        ([v2.RandomResizedCrop(32)], {"image_size": 16}, CENTRE),
        ([v2.RandomResizedCrop(16)], {"eval_transforms": [v2.Identity()]}, CENTRE),
        ([v2.RandomResizedCrop(16)], {"eval_transforms": SQUASH}, SQUASH),
        ([v2.RandomResizedCrop(16)], {"eval_crop": False}, SQUASH),
        ([v2.RandomResizedCrop((10, 40))], {}, [v2.Resize(20), v2.CenterCrop((10, 40))]),
        ([v2.RandomShortestSize([20, 30]), v2.RandomCrop(16)], {}, CENTRE),
        ([v2.Resize(20), v2.RandomCrop(16)], {}, [v2.Resize(20), v2.CenterCrop(16)]),
        ([v2.Resize((20, 20)), v2.RandomCrop(16)], {}, [v2.Resize((20, 20)), v2.CenterCrop(16)]),
        ([v2.CenterCrop(32), v2.Resize(16)], {}, [v2.Resize(20), v2.CenterCrop(16)]),
        ([v2.RandomCrop(16, padding=2)], {}, [v2.CenterCrop(16)]),
        ([v2.RandomCrop(16, padding=4, padding_mode="edge")], {}, [v2.CenterCrop(16)]),
        ([v2.ToPILImage(), v1.RandomResizedCrop(16), v1.PILToTensor()], {}, CENTRE),
        ([lambda image: v2.RandomResizedCrop(16)(image)], {}, CENTRE),
        ([type("Zoom", (v2.RandomResizedCrop,), {})(16)], {}, CENTRE),
        ([v2.Resize(20), lambda image: image[:, :16, :16]], {}, [v2.Resize(20), v2.CenterCrop(16)]),
        ([type("RandomResizedCrop", (v2.Resize,), {})((16, 16))], {}, SQUASH),
        ([lambda image: v2.ColorJitter(0.5)(SQUASH[0](image))], {}, SQUASH),
        ([v2.Resize((16, 16), v2.InterpolationMode.NEAREST), v2.RandomInvert()], {}, SQUASH),
        (SQUASH, {}, SQUASH),
        ([], {"image_size": 16}, SQUASH),
        ([], {"image_size": 16, "eval_crop": 0.8}, [v2.Resize(20), v2.CenterCrop(16)]),
    ],
)
def test_evaluation_shows_as_much_of_an_image_as_training(training, options, expected):
    datamodule = lc.MixUpDataModule(**ROWS, train_transforms=training, **options)
    assert torch.equal(evaluated(datamodule), v2.Compose(expected)(IMAGE))


FLOAT = v2.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    ("training", "evaluation", "message"),
    [
        ([FLOAT, v2.Normalize([0.5], [0.25])], [FLOAT], "training normalises with"),
        ([v2.Resize(None, max_size=16), v2.Pad(2)], [], "evaluation squashes"),
        ([], [v2.RandomHorizontalFlip()], "held-out images go through RandomHorizontalFlip"),
    ],
)
def test_evaluation_that_is_unlike_training_is_refused(training, evaluation, message):
    with pytest.raises(lc.InputError, match=message):
        lc.MixUpDataModule(**ROWS, train_transforms=training, eval_transforms=evaluation).setup()


class Keeping(LightningModule):
    """Keeps what it is tested on."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        return self.weight * 1

    def test_step(self, batch):
        self.seen.append(batch)

    predict_step = test_step


def checkpoint_of(datamodule, folder):
    (trainer := make_trainer(max_steps=1)).fit(Keeping(), datamodule)
    trainer.save_checkpoint(folder / "a.ckpt")
    return folder / "a.ckpt"


def first_batch(datamodule, stage="test", **options):
    getattr(make_trainer(), stage)(model := Keeping(), datamodule, **options)
    return model.seen[0]


@pytest.fixture
def folders(tmp_path):
    """The second lacks a class, and has another mean and another size."""
    rng = np.random.default_rng(0)
    for name, classes, shape in ("one", "abc", (20, 30, 3)), ("other", "ac", (50, 40, 3)):
        for label in classes:
            (tmp_path / name / label).mkdir(parents=True)
            for n in range(2):
                pixels = rng.integers(5 * shape[0], size=shape, dtype=np.uint8)
                Image.fromarray(pixels).save(tmp_path / name / label / f"{n}.png")
    return tmp_path / "one", tmp_path / "other"


NORMALISED = [FLOAT, v2.Normalize([0.2, 0.4, 0.6], [0.3] * 3)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"train_transforms": [v2.Resize(20), v2.RandomCrop(16)]},
        {"image_size": 12, "eval_crop": 0.8, "mean": 0.3, "store_size": 14},
        {
            "train_transforms": [v2.RandomResizedCrop(16), *NORMALISED],
            "eval_transforms": [v2.Resize(24), v2.CenterCrop(16), *NORMALISED],
        },
    ],
)
def test_a_checkpoint_brings_its_preprocessing_and_classes_to_other_images(folders, options):
    one, other = folders
    trained = lc.MixUpDataModule(one, test_path=other, **options)
    checkpoint, expected = checkpoint_of(trained, one.parent), first_batch(trained)
    assert expected[1].tolist() == [0, 0, 2, 2]
    for stage in ("test", "predict"):
        bare = lc.MixUpDataModule(other, test_path=other, data_checks="warn")
        torch.testing.assert_close(first_batch(bare, stage, ckpt_path=checkpoint), expected)
        assert bare.classes == ["a", "b", "c"]
        assert bare.image_preprocessing == trained.image_preprocessing


def test_a_preparation_that_a_checkpoint_cannot_hold_must_be_given_again(folders):
    steps = [v2.Grayscale(3)]
    trained = lc.MixUpDataModule(folders[0], train_transforms=steps, eval_transforms=steps)
    given = {"ckpt_path": checkpoint_of(trained, folders[0].parent)}
    paths = {"path": folders[0], "test_path": folders[1]}
    with pytest.raises(lc.InputError, match="prepared by Grayscale.*eval_transforms"):
        first_batch(lc.MixUpDataModule(**paths), **given)
    assert len(first_batch(lc.MixUpDataModule(**paths, eval_transforms=steps), **given)[0]) == 4


def test_a_ready_dataset_that_numbers_a_checkpoints_classes_differently_is_refused(folders):
    checkpoint = checkpoint_of(lc.MixUpDataModule(folders[0]), folders[0].parent)
    with pytest.raises(lc.InputError, match="'c' is 2 in the checkpoint and 1 in the test"):
        first_batch(lc.MixUpDataModule(test_dataset=ImageFolder(folders[1])), ckpt_path=checkpoint)


def test_a_checkpoint_brings_the_options_of_a_padded_batch(tmp_path):
    options = {"min_size": 40, "mean": [0.1] * 3, "boxes_relative_to": "image", "store_size": 48}
    trained = lc.DetectionDataModule(padded=True, **options)
    checkpoint = checkpoint_of(trained, tmp_path)
    found = first_batch(lc.DetectionDataModule(padded=True), ckpt_path=checkpoint)
    torch.testing.assert_close(found, first_batch(trained), rtol=0, atol=0)


def test_a_subset_that_a_subclass_holds_follows_the_model_and_then_the_next_one(tmp_path):
    class Half(lc.MixUpDataModule):
        def setup(self, stage=None):
            super().setup(stage)
            self.half = getattr(self, "half", None) or Subset(self.datasets["train"], [0])

    def model_for(side):
        (model := Keeping()).image_preprocessing = {"size": [side, side]}
        return model

    datamodule, trainer = Half(**ROWS, test_dataset=ROWS["val_dataset"]), make_trainer(max_steps=1)
    datamodule.setup()
    trainer.fit(model := model_for(12), datamodule)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer.test(model, datamodule, ckpt_path=tmp_path / "a.ckpt", verbose=False)
    assert datamodule.half[0][0].shape == model.seen[0][0].shape[1:] == (3, 12, 12)
    datamodule.follow_model(model_for(10))
    assert datamodule.half[0][0].shape == (3, 10, 10)


def test_a_continued_run_keeps_its_crop_at_the_size_of_its_transforms():
    first = lc.MixUpDataModule(**ROWS, train_transforms=[v2.Resize(20), v2.RandomCrop(16)])
    first.setup()
    resumed = lc.MixUpDataModule(**ROWS, train_transforms=[v2.RandomResizedCrop(8)])
    resumed.load_state_dict(first.state_dict())
    assert torch.equal(evaluated(resumed), v2.Compose([v2.Resize(10), v2.CenterCrop(8)])(IMAGE))


def test_a_function_of_the_users_own_is_described_by_what_it_does():
    def described(*steps):
        datamodule = lc.MixUpDataModule(**ROWS, train_transforms=steps, eval_transforms=steps)
        return datamodule.image_preprocessing

    scaled = described(*CENTRE, lambda image: image / 127.5 - 1)
    assert (scaled["mean"], scaled["std"], scaled["keep_aspect"]) == ([0.5], [0.5], True)
    assert "transforms" not in scaled
    assert described(FLOAT, torch.sqrt)["mean"] is None
    assert described(*CENTRE, lambda image: image.flip(0))["transforms"][-1] == "<lambda>"


def test_an_evaluation_transform_for_one_size_is_tried_on_no_other():
    datamodule = lc.MixUpDataModule(**ROWS, eval_transforms=[lambda image: image.view(3, 40, 80)])
    assert torch.equal(evaluated(datamodule), IMAGE)


def test_torchvisions_preset_is_described_by_its_steps():
    preset = ResNet18_Weights.DEFAULT.transforms(crop_size=16, resize_size=20)
    datamodule = lc.MixUpDataModule(**ROWS, train_transforms=preset, eval_transforms=preset)
    steps = datamodule.image_preprocessing
    assert (steps["resize"], steps["keep_aspect"], steps["size"]) == ([20, 20], True, [16, 16])
    assert steps["mean"] == preset.mean and "transforms" not in steps


def test_transforms_for_pil_images_get_advice_that_works():
    def make(*steps):
        return lc.MixUpDataModule(**ROWS, train_transforms=steps, eval_transforms=steps)

    with pytest.raises(lc.InputError, match="ToPILImage"):
        make(v1.ToTensor()).setup()
    assert torch.equal(evaluated(make(v2.ToPILImage(), v1.ToTensor())), IMAGE / 255)


def test_inspection_undoes_a_normalisation_of_the_users_own():
    steps, figure = [FLOAT, v2.Normalize([0.1], [0.1])], Figure()
    datamodule = lc.MixUpDataModule(**ROWS, train_transforms=steps, eval_transforms=steps)
    datamodule.draw_samples(figure)
    drawn = figure.axes[0].images[0].get_array()
    assert np.allclose(drawn, IMAGE.permute(1, 2, 0).numpy() / 255, atol=1e-4)


class Counting(ImageFolder):
    reads = 0

    def __getitem__(self, index):
        Counting.reads += 1
        return super().__getitem__(index)


def write_folder(root, names, each):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for n in range(each):
            Image.new("RGB", (8, 6), (n, 80 * number, 0)).save(root / name / f"{n}.bmp")
    return root


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(1, 300)), lambda d: ConcatDataset([d, d])]
)
def test_an_image_folder_keeps_its_names_and_is_not_decoded_for_its_labels(tmp_path, wrap):
    dataset = wrap(Counting(write_folder(tmp_path, ["ant", "bee", "cat"], 100)))
    Counting.reads = 0
    datamodule = lc.MixUpDataModule(train_dataset=dataset, val_fraction=0.2, balance_classes=True)
    datamodule.setup()
    assert datamodule.classes == ["ant", "bee", "cat"] and Counting.reads < 50
    assert list(datamodule.labels_of("val")) == [y for _, y in datamodule.datasets["val"]]


def test_labels_that_a_dataset_changes_are_read_and_get_no_wrong_names(tmp_path):
    class Merging(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, label // 2

    write_folder(tmp_path, ["ant", "bee", "cat"], 2)
    for dataset in (Merging(tmp_path), ImageFolder(tmp_path, target_transform=lambda y: y // 2)):
        datamodule = lc.MixUpDataModule(train_dataset=dataset)
        assert datamodule.classes == ["0", "1"]
        assert np.array_equal(datamodule.labels_of("train"), [0, 0, 0, 0, 1, 1])


def test_folders_that_number_a_class_differently_are_refused(tmp_path):
    train = ImageFolder(write_folder(tmp_path / "train", ["ant", "bee", "cat"], 1))
    val = ImageFolder(write_folder(tmp_path / "val", ["ant", "cat"], 1))
    with pytest.raises(lc.InputError, match="'cat' is 2 in a train Dataset and 1 in a val"):
        lc.MixUpDataModule(train_dataset=train, val_dataset=val).setup()


def test_an_image_that_a_dataset_has_cropped_is_not_cropped_again(tmp_path):
    Image.fromarray(IMAGE.permute(1, 2, 0).numpy()).save(write_folder(tmp_path, "a", 0) / "a/0.png")
    train = ImageFolder(tmp_path, v2.Compose([v2.ToImage(), v2.Resize(20), v2.RandomCrop(16)]))
    own = v2.Compose([v2.ToImage(), v2.Resize(20), v2.CenterCrop(16)])
    for val in (ImageFolder(tmp_path), ImageFolder(tmp_path, own)):
        datamodule = lc.MixUpDataModule(train_dataset=train, val_dataset=val)
        assert torch.equal(evaluated(datamodule), own(IMAGE))
