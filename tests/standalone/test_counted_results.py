"""A model whose results have sizes from data, as a Program, an archive and a library."""

import numpy as np
import pytest
import torch
from built import arrays, assert_close, built, compile_c, run_example
from programs import on_arm
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.host.ir import CallAten


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)

    def forward(self, features, scores, labels):
        keep = scores > 0
        classes, counts = labels[keep].unique(return_counts=True)
        kept = self.head(features[keep]).softmax(-1)
        refilled = features.masked_scatter(keep[:, None], features[keep].flip(0))
        repeated = torch.cat([classes.repeat_interleave(counts), labels.bincount()])
        return kept, keep.nonzero(), counts, repeated, refilled, torch.searchsorted(classes, labels)


def arguments(length, chosen):
    generator = torch.Generator().manual_seed(length + chosen)
    scores = (chosen - torch.randperm(length, generator=generator)).float()
    return torch.randn(length, 8, generator=generator), scores, torch.randint(0, 9, (length,), generator=generator)


CALLS = [(7, 3), (7, 0), (7, 1), (1, 1), (1, 0), (0, 0), (20_000, 9_000)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Filter().requires_grad_(False), tmp_path_factory.mktemp("filter")
    program = fusewright.compile(model, arguments(7, 3), dynamic_shapes=[{0: Dim("boxes")}] * 3)
    program.save(folder / "filter.fw")
    return model, program, folder, built(fusewright.load(folder / "filter.fw"), folder)


def test_no_python_runs_between_the_kernels_of_its_program(made):
    names = [row.name for row in made[1].profile(*arguments(7, 3)).rows]
    assert not made[1].report.fallbacks
    assert names and not [name for name in names if CallAten.__name__ in name]


@pytest.mark.parametrize("recompile", [False, True])
def test_an_archive_gives_eagers_results(made, recompile):
    model, _, folder, _ = made
    program = fusewright.load(folder / "filter.fw", recompile)
    for sizes in CALLS:
        torch.testing.assert_close(program(*arguments(*sizes)), model(*arguments(*sizes)))


@pytest.mark.parametrize("sizes", CALLS)
def test_a_library_gives_eagers_results(made, sizes):
    assert_close(made[3].load()(*arrays(arguments(*sizes))), made[0](*arguments(*sizes)))


def test_the_c_example_writes_them(made):
    example = compile_c(made[2])
    for sizes in ((7, 3), (7, 0)):
        done, results = run_example(example, arguments(*sizes))
        assert done.returncode == 0, done.stderr
        assert_close(tuple(results), made[0](*arguments(*sizes)))


@pytest.mark.slow
def test_arm_gives_them_too(made, tmp_path):
    runner = on_arm("cortex-a53")
    made[1].build(tmp_path, "linux-aarch64")
    example = compile_c(tmp_path, target="linux-aarch64")
    for sizes in ((7, 0), (20_000, 9_000)):
        done, results = run_example(example, arguments(*sizes), runner)
        assert done.returncode == 0, done.stderr
        assert_close(tuple(results), made[0](*arguments(*sizes)))


def test_the_header_names_each_size_and_its_bound(made):
    header = (made[2] / "model.h").read_text()
    assert "result[0]: float32[#1, 3]\n *     where #1 is found in the call, and is at most boxes\n" in header
    assert "result[4]: float32[boxes, 8]" in header


def test_run_into_takes_outputs_of_the_right_shape_only(made):
    model, _, _, module = made
    run, given = module.load(), arrays(arguments(7, 3))
    outputs = tuple(np.zeros_like(each) for each in arrays(model(*arguments(7, 3))))
    assert_close(run.run_into(outputs, *given), model(*arguments(7, 3)))
    with pytest.raises(module.ArgumentError, match=r"must have shape \[4, \d\], but got \[3, \d\]"):
        run.run_into(outputs, *arrays(arguments(7, 4)))


def test_bad_data_is_an_error_and_the_model_stays_usable(made):
    model, _, _, module = made
    run = module.load()
    features, scores, labels = arrays(arguments(7, 3))
    with pytest.raises(module.SizeError, match="non-negative"):
        run(features, scores, labels - 9)
    assert_close(run(features, scores, labels), model(*arguments(7, 3)))
