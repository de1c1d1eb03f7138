"""Files that releases wrote. They must never be made anew."""

import pickle
from pathlib import Path

import pytest
import torch
from served_models import Decoder, Listener, Particular, Tagger, assert_same, with_known_weights

import fusewright

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickle_opens_with_its_state(version):
    """It was made after one call with ones."""
    program = pickle.loads((FOLDER / f"version{version}_decoder.pickle").read_bytes())
    model, x = with_known_weights(Decoder()), torch.randn(1, 8)
    model(torch.ones(1, 8))
    assert_same(program(x), model(x))
    assert_same(program.clone()(x), with_known_weights(Decoder())(x))


def test_a_dynamic_archive_serves_its_whole_range():
    model, program = with_known_weights(Listener()), fusewright.load(FOLDER / "version1_listener.fw")
    for batch, frames in [(3, 9), (1, 1), (16, 5), (0, 4), (64, 128)]:
        sound = torch.randn(batch, 2, frames)
        assert_same(program(sound), model(sound))


def test_rounded_weights_of_each_format_open():
    model, program = with_known_weights(Tagger()), fusewright.load(FOLDER / "version2.fw")
    assert {each.name: each.format for each in program.report.weights} == Tagger.FORMATS
    for length in (1, 9):
        tokens = torch.arange(length) * 3
        assert (program(tokens) - model(tokens)).norm() < 0.1 * model(tokens).norm()


def test_conditions_on_sizes_keep_their_meaning():
    program = fusewright.load(FOLDER / "version2_particular.fw")
    for rows, width, length in [(3, 16, 7), (1, 81, 1), (7, 1, 129)]:
        call = torch.randn(rows, width), torch.randn(length)
        assert_same(program(*call), Particular()(*call))
    for rows, width, length in [(5, 16, 7), (3, 15, 7), (3, 100, 7), (3, 16, 8), (3, 16, 131)]:
        with pytest.raises(fusewright.FusewrightError, match="but got"):
            program(torch.randn(rows, width), torch.randn(length))
