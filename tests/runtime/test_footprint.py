import ctypes
import sys

import pytest

from benchmarks.probes.process import run_probe


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.slow
def test_live_graphs_are_small_and_dropped_ones_leave_nothing():
    growth = run_probe("footprint", 96, 48)
    assert growth["dropped"]["heap"] < 1500
    assert growth["live"]["code"] > 0
    assert growth["live"]["resident"] - growth["live"]["code"] <= 100 * 1024
