import os

import pytest

from tests.cuda.models import Models
from tests.cuda.stand_in.machine import Machine


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """All test processes share the folder, as vLLM keeps what it has compiled under its model's path."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    return Models(folder / "models")


@pytest.fixture
def machine_with(tmp_path):
    """Makes a machine with some number of one kind of card."""
    return lambda card, count=1: Machine(tmp_path / "machine", card, count)
