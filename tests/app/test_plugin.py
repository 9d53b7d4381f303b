"""The search-path plugin, as another Hydra app meets it."""

import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import instantiate

import lightning_collate as lc


@pytest.fixture
def their_app(tmp_path):
    files = {
        "config": "defaults: [{datamodule: rnn}, {model: rnn}, {optional trainer: default}]",
        "datamodule/rnn": "theirs: true",
        "model/rnn": "theirs: true",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(content)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        yield


def test_their_own_configs_win_and_only_our_datamodules_are_offered(their_app):
    assert compose("config") == {"datamodule": {"theirs": True}, "model": {"theirs": True}}
    groups = GlobalHydra.instance().hydra.list_all_config_groups()
    assert {group for group in groups if not group.startswith("hydra")} == {"datamodule", "model"}


@pytest.mark.parametrize("name", ["seq2seq", "mixup", "detection"])
def test_our_datamodule_builds_there_and_changes_nothing_else(their_app, name):
    config = compose("config", [f"datamodule={name}", "datamodule.batch_size=3"])
    assert set(config) == {"datamodule", "model"} and config.model == {"theirs": True}
    datamodule = instantiate(config.datamodule)
    assert isinstance(datamodule, lc.CollateDataModule) and datamodule.batch_size == 3


def test_the_plugin_and_the_package_import_no_torch():
    code = "import sys, hydra, lightning_collate; hydra.initialize(None, version_base=None); "
    code += "assert 'hydra_plugins.lightning_collate_configs' in sys.modules; "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads():
    assert all(getattr(lc, name).__doc__ for name in lc.__all__)
