import pytest
import torch

from fusewright.capture.dynamo import backend, warm


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Compiles as a new process would. The function's `traces` count the graphs that were not found."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    traces, trace = [], backend.trace_functional
    monkeypatch.setattr(backend, "trace_functional", lambda *a, **k: traces.append(1) or trace(*a, **k))

    def restart(function, **options):
        torch.compiler.reset()
        warm._compiled_here.clear()
        traces.clear()
        return torch.compile(function, backend="fusewright", **options)

    restart.traces = traces
    return restart
