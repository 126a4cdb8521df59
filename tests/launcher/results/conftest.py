import pytest

from shardrun.launcher.results.gguf.llama_cpp import FOLDER_VARIABLE, find_llama_cpp
from shardrun.trainer.util.errors import UserError


@pytest.fixture(scope="module")
def tools():
    try:
        return find_llama_cpp(None, with_server=True)
    except UserError:
        pytest.skip(f"needs llama.cpp: run scripts/get-llama-cpp DIR, and set {FOLDER_VARIABLE} to DIR")
