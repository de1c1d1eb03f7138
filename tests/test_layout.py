"""What import-linter cannot check of the layout."""

from collections import Counter
from pathlib import Path

import torch

import fusewright


def test_no_folder_has_more_than_twenty_modules():
    counts = Counter(path.parent for path in Path(fusewright.__file__).parent.rglob("*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}


def test_source_lines_skip_the_folders_that_trace():
    """Lowering knows them by name."""

    def resized(x):
        return torch.nn.functional.interpolate(x, scale_factor=1.5)

    origins = [
        origin for kernel in fusewright.explain(resized, torch.ones(1, 1, 4)).kernels for origin in kernel.origins
    ]
    assert {(origin.file, origin.line) for origin in origins} == {(__file__, resized.__code__.co_firstlineno + 1)}
    layer = fusewright.explain(torch.nn.Sequential(torch.nn.Softmax(0)), torch.ones(3))
    assert not any(origin.file.startswith(fusewright.__path__[0]) for origin in layer.kernels[0].origins)
