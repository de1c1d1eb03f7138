import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """`world(n)` is a group of `n` processes, which the tests of this folder share."""
    worlds = {size: Ranks(size, lambda: tmp_path_factory.mktemp("ranks")) for size in (1, 2, 3, 4)}
    yield worlds.__getitem__
    for each in worlds.values():
        each.stop()
