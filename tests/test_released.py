"""What released programs rely on: the names that the docs and examples of a release show.

`stored/released.json` has each call as `signature_of` gave it, but for the options that a task
refused or ignored. An entry may go or change only with an upgrade step in the changelog.
"""

import inspect
import json

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from processes import ROOT

import lightning_collate as lc

RELEASED = json.loads((ROOT / "tests/stored/released.json").read_text())
DATA = ROOT / "tests/stored/data"
NEW_DEFAULTS = {("LanguageModel", "max_new_tokens"): None}  # Each is in the changelog.
INSTANCES = {
    "CollateDataModule": lambda: lc.CollateDataModule.from_datasets([1, 2]),
    "DetectionDataModule": lambda: lc.DetectionDataModule(DATA.parent / "format1/boxes"),
    "LanguageModelDataModule": lambda: lc.LanguageModelDataModule(DATA / "prompts.jsonl"),
    "MixUpDataModule": lambda: lc.MixUpDataModule(DATA / "images.npz"),
    "RNNDataModule": lambda: lc.RNNDataModule(DATA / "texts.jsonl"),
    "Seq2SeqDataModule": lambda: lc.Seq2SeqDataModule(DATA / "pairs.tsv"),
    "PreparedData": lambda: lc.RNNDataModule(DATA / "texts.jsonl").prepared_data,
    "PlannedLoader": lambda: lc.PlannedLoader([1, 2], lc.BatchPlan(2, batch_size=2)),
    "GatherPredictions": lambda: lc.GatherPredictions(),
    "Record": lambda: lc.Record("a"),
    "Detector": lambda: lc.Detector(num_classes=2),
    "ImageClassifier": lambda: lc.ImageClassifier(num_classes=2),
    "LanguageModel": lambda: lc.LanguageModel(vocab_size=9, hidden_size=8),
    "RNNClassifier": lambda: lc.RNNClassifier(num_classes=2, vocab_size=9),
    "Translator": lambda: lc.Translator(vocab_size=9),
}


def signature_of(function):
    """Name -> its place if it is positional, and its default if that is a plain value."""
    found = {}
    if isinstance(function, type) and issubclass(function, Exception):
        return found
    parameters = inspect.signature(function).parameters.values()
    for place, parameter in enumerate(p for p in parameters if p.name != "self"):
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            found[parameter.name] = {}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                found[parameter.name]["place"] = place
            if parameter.default is not parameter.empty:
                found[parameter.name]["optional"] = True
            if isinstance(parameter.default, str | int | float | None):
                found[parameter.name]["default"] = parameter.default
    return found


def find(name):
    found = lc
    for part in name.split("."):
        found = getattr(found, part)
    return found


def keys_of(config, prefix=""):
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from keys_of(value, f"{prefix}{key}.")


def composed_keys(choice):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        return set(keys_of(OmegaConf.to_container(compose("train", [choice]))))


def test_every_released_name_is_exported():
    assert {name.partition(".")[0] for name in RELEASED["signatures"]} <= set(lc.__all__)


@pytest.mark.parametrize("owner", RELEASED["attributes"])
def test_a_released_attribute_still_exists(owner):
    instance = INSTANCES[owner]()
    assert [name for name in RELEASED["attributes"][owner] if not hasattr(instance, name)] == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_still_binds_alike(name):
    then, now = RELEASED["signatures"][name], signature_of(find(name))
    for argument, facts in then.items():
        assert argument in now
        if (name, argument) in NEW_DEFAULTS:
            facts = facts | {"default": NEW_DEFAULTS[name, argument]}
        assert facts.items() <= now[argument].items(), argument
    assert all("optional" in now[new] for new in now.keys() - then.keys())


@pytest.mark.parametrize("choice", RELEASED["config_keys"])
def test_a_released_config_key_still_exists(choice):
    assert set(RELEASED["config_keys"][choice]) <= composed_keys(choice)
