import shutil

import pytest
from support import FIXTURES


@pytest.fixture(scope="session")
def with_tokenizer(tmp_path_factory):
    """Copies a fixture that has no tokenizer files, and adds those that the others share."""

    def copy(name):
        folder = shutil.copytree(FIXTURES / name, tmp_path_factory.mktemp("model") / name)
        for path in (FIXTURES / "llama").glob("tokenizer*.json"):
            shutil.copy(path, folder)
        return folder

    return copy
