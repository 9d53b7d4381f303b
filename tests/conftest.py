import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# For the processes that tests start too: weights are equal only with the same number of threads.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("LIGHTNING_COLLATE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LIGHTNING_COLLATE_DATA is not set")
    return Path(folder)


def pytest_collection_finish():
    gc.freeze()  # Lightning collects garbage often, and the imported modules never are any


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("LIGHTNING_COLLATE_HUB"):
        pytest.skip("LIGHTNING_COLLATE_HUB is not set")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LIGHTNING_COLLATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
