import pytest

from tests.modules import small_module


@pytest.fixture
def folder(tmp_path):
    """Of a saved module."""
    small_module().save(tmp_path / "model.sparsec")
    return tmp_path / "model.sparsec"


@pytest.fixture
def standalone(tmp_path):
    small_module().save(tmp_path / "model.sparsec", standalone=True)
    return tmp_path / "model.sparsec"
