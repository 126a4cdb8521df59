"""Fixtures that the whole suite shares."""

import os
from functools import cache
from pathlib import Path

import pytest

from support.tiny import make_model, write_chats


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    """Keeps prepared data out of the user's own cache, for child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("SHARDRUN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("SHARDRUN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set SHARDRUN_TEST_DATA to the folder of public data")
    return Path(folder)


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Eleven uneven chats: in batches of five, an epoch ends on a batch of one."""
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows=11)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the folder of one of `support.models.families.FAMILIES`, by its `model_type`."""
    from support.models.families import make_family

    return cache(lambda model_type: make_family(tmp_path_factory.mktemp(model_type), model_type))
