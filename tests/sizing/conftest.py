import pytest

from tests.sizing.shapes import write_folders


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("shapes"))
