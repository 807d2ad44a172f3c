import pytest


@pytest.fixture(autouse=True)
def _outside_the_repository(tmp_path, monkeypatch):
    """Each run would ask git for its status."""
    monkeypatch.chdir(tmp_path)
