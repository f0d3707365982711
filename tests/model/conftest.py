import os

import pytest

import tilefill


@pytest.fixture(scope="session")
def demo():
    try:
        model = tilefill.load("demo-diffusion", quant="f32", kv="f32", context=128)
    except tilefill.ModelNotFound as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the base model cannot be fetched: {error}")
    with model:
        yield model
