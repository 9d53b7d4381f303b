import inspect

import pytest
import torch
from toys import make_trainer

import lightning_collate as lc

NEEDED = {
    "RNNClassifier": {"num_classes": 2, "vocab_size": 9},
    "ImageClassifier": {"num_classes": 2},
    "Detector": {"num_classes": 2},
    "Translator": {"vocab_size": 9},
}


def build(name, **options):
    return getattr(lc, name)(**NEEDED[name] | options)


@pytest.mark.parametrize("name", NEEDED)
def test_each_option_is_visible_documented_saved_and_suggested(name):
    kind = getattr(lc, name)
    options = inspect.signature(kind).parameters
    assert {"lr", "weight_decay", "warmup_steps", "decay_epochs"} < set(options)
    assert all(f"    {option}: " in kind.__doc__ for option in options)
    saved = build(name, lr=0.5).hparams
    assert set(saved) == set(options) and saved.lr == 0.5
    with pytest.raises(TypeError, match="did you mean weight_decay"):
        build(name, wieght_decay=0)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("ImageClassifier", "weights", "nonsense"),
        ("Detector", "weights", "DEFAULT"),
        ("Detector", "min_size", 0),
        ("Detector", "decay_epochs", -1),
        ("Translator", "decoder_layers", 0),
        ("Translator", "warmup_steps", "many"),
        ("RNNClassifier", "label_smoothing", 2),
        ("RNNClassifier", "vocab_size", None),
    ],
)
def test_a_senseless_value_is_refused_by_name(name, option, value):
    with pytest.raises(lc.InputError, match=option):
        build(name, **{option: value})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ImageClassifier", {"width": 8, "architecture": "squeezenet1_1"}),
        ("Translator", {"heads": 2, "architecture": "gru"}),
        ("RNNClassifier", {"embedding_size": 8, "vocab_size": None, "feature_size": 2}),
    ],
)
def test_an_option_that_the_network_lacks_gets_a_warning(name, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))}=.* has no effect"):
        build(name, **options)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_dropout_acts_on_a_torchvision_network_in_training_only(dropout):
    model = build("ImageClassifier", architecture="shufflenet_v2_x0_5", dropout=dropout)
    images = torch.rand(2, 3, 16, 16)
    assert torch.equal(model(images), model(images)) == (dropout == 0)
    assert torch.equal(model.eval()(images), model(images))


@pytest.mark.parametrize(("steps", "lines"), [(2, 1), (3, 0)])
def test_a_run_that_never_left_its_warm_up_is_told_so(steps, lines, caplog):
    datamodule = lc.RNNDataModule(train_dataset=[("a", "x"), ("b", "y")])
    model = lc.RNNClassifier(**datamodule.data_info, hidden_size=4, warmup_steps=3)
    make_trainer(max_steps=steps).fit(model, datamodule)
    assert caplog.text.count("within its warm-up of 3") == lines and "waited" not in caplog.text
