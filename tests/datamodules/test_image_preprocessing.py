import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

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
        (SQUASH, {}, SQUASH),
        ([], {"image_size": 16}, SQUASH),
        ([], {"image_size": 16, "eval_crop": 0.8}, [v2.Resize(20), v2.CenterCrop(16)]),
    ],
)
def test_evaluation_shows_as_much_of_an_image_as_training(training, options, expected):
    datamodule = lc.MixUpDataModule(**ROWS, train_transforms=training, **options)
    assert torch.equal(evaluated(datamodule), v2.Compose(expected)(IMAGE))


FLOAT = v2.ToDtype(torch.float32, scale=True)


class LongestMaxSize(v2.Identity):
    """Has the name of albumentations' transform."""


@pytest.mark.parametrize(
    ("training", "evaluation", "message"),
    [
        ([FLOAT, v2.Normalize([0.5], [0.25])], [FLOAT], "training normalises with"),
        ([LongestMaxSize(), v2.Pad(2)], [], "evaluation squashes"),
        ([], [v2.RandomHorizontalFlip()], "held-out images go through RandomHorizontalFlip"),
        ([v2.RandomResizedCrop(8)], CENTRE, r"give \[16, 16\], which is then resized"),
    ],
)
def test_evaluation_that_is_unlike_training_gets_a_warning(training, evaluation, message):
    with pytest.warns(UserWarning, match=message):
        lc.MixUpDataModule(**ROWS, train_transforms=training, eval_transforms=evaluation).setup()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_keeps_the_crop_that_its_checkpoint_has(is_older):
    def make():
        return lc.MixUpDataModule(**ROWS, train_transforms=[v2.RandomResizedCrop(16)])

    first, resumed, tested = make(), make(), make()
    schema, state = first.data_schema, first.state_dict()
    if is_older:
        state = {key: state[key] for key in ("format_version", "batch_size")}
        schema = {key: schema[key] for key in ("size", "mean", "std", "channels", "median_size")}
    resumed.setup()
    resumed.load_state_dict(state)
    again = make()
    again.load_state_dict(resumed.state_dict())
    tested.use_schema(schema)
    for datamodule in (resumed, again, tested):
        assert torch.equal(evaluated(datamodule), v2.Compose(SQUASH if is_older else CENTRE)(IMAGE))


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
