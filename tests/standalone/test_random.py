"""A library's random ops differ from model to model and from process to process, unless they are seeded."""

import subprocess
import sys

import pytest
import torch
from built import built, compile_c, run_example

import fusewright

FORKING = """
import os
import numpy as np
import model

def draws_as_its_child(opened):
    reader, writer = os.pipe()
    child = os.fork()
    drawn = opened(np.zeros(8, np.float32)).tobytes()
    if child == 0:
        os._exit(os.write(writer, drawn) != len(drawn))
    assert os.waitpid(child, 0)[1] == 0
    return os.read(reader, len(drawn)) == drawn

opened = model.load()
assert not draws_as_its_child(opened)
opened.seed(3)
assert draws_as_its_child(opened)
"""
X = torch.zeros(8)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    return folder, built(fusewright.compile(lambda x: x + torch.rand_like(x), X), folder)


def draw(model):
    return tuple(model(X.numpy()))


def test_open_models_draw_numbers_of_their_own_also_after_a_reset(noise):
    first, second = noise[1].load(), noise[1].load()
    draws = [draw(first), draw(first), draw(second)]
    first.reset()
    assert len({*draws, draw(first)}) == 4


def test_a_seed_gives_the_same_numbers_again_and_a_reset_goes_back_to_it(noise):
    first, second = noise[1].load(), noise[1].load()
    first.seed(0)
    wanted = [draw(first), draw(first)]
    assert wanted[0] != wanted[1]
    draw(second)
    second.seed(0)
    first.reset()
    for model in (first, second):
        assert [draw(model), draw(model)] == wanted
    second.seed(1)
    assert draw(second) not in wanted
    with pytest.raises(ValueError, match="seed must be an integer"):
        second.seed(0.5)


def test_processes_draw_numbers_of_their_own_forked_ones_too(noise):
    example = compile_c(noise[0])
    assert len({tuple(run_example(example, [X])[1][0]) for _ in range(2)}) == 2
    subprocess.run([sys.executable, "-c", FORKING], cwd=noise[0], check=True, timeout=60)
