import pytest

from toolkit import params


@pytest.fixture(scope="session")
def node():
    """Make a plain node with these settings."""

    def node(**values):
        tree = params.Params()
        for name, value in values.items():
            tree.Define(name, value, f"About {name}.")
        return tree

    return node
