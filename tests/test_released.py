"""What released programs rely on. `stored/released.json` may grow, and never lose an entry."""

import inspect
import json

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from processes import ROOT

import lightning_collate as lc

RELEASED = json.loads((ROOT / "tests/stored/released.json").read_text())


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
            if isinstance(parameter.default, str | int | float | None):
                found[parameter.name]["default"] = parameter.default
            elif parameter.default is not parameter.empty:
                found[parameter.name]["optional"] = True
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
    assert {name for name in RELEASED["signatures"] if "." not in name} <= set(lc.__all__)
    for name in RELEASED["attributes"]:
        owner, _, attribute = name.partition(".")
        assert hasattr(find(owner), attribute), name


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_still_binds_alike(name):
    then, now = RELEASED["signatures"][name], signature_of(find(name))
    for argument, facts in then.items():
        assert facts.items() <= now.get(argument, {"gone": True}).items(), argument
        assert argument in now
    assert all(now[new].keys() & {"default", "optional"} for new in now.keys() - then.keys())


@pytest.mark.parametrize("choice", RELEASED["config_keys"])
def test_a_released_config_key_still_exists(choice):
    assert set(RELEASED["config_keys"][choice]) <= composed_keys(choice)
