"""Export's own guards do not narrow a program's range where a size inside the model, such as its tokens, is 1."""

import pytest
import torch
import torch.nn.functional as F
from served_models import assert_same
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.serving.program import instance_of

ANY = Dim.AUTO


def assert_compiled_for(program, model, calls):
    instance = instance_of(program)
    for arguments in calls:
        with torch.no_grad():
            assert_same(program(*arguments), model(*arguments))
        assert instance.prepare(arguments)[0] is not instance.executables.last_resort


def test_the_first_token_after_an_empty_cache():
    def model(cache, x):
        keys = torch.cat([cache, x], 1)
        return F.scaled_dot_product_attention(x, keys, keys)

    sizes = {1: Dim("past")}, {1: Dim("new", min=1)}
    program = fusewright.compile(model, (torch.ones(2, 5, 4), torch.ones(2, 3, 4)), dynamic_shapes=sizes)
    calls = [(torch.randn(2, past, 4), torch.randn(2, new, 4)) for past in (0, 1, 3) for new in (1, 2)]
    assert_compiled_for(program, model, calls)


def test_an_image_of_one_patch():
    patches, attention = nn.Conv2d(3, 8, 4, 4), nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def model(image):
        tokens = patches(image).flatten(2).transpose(1, 2)
        return attention(tokens, tokens, tokens, need_weights=False)[0].contiguous()

    program = fusewright.compile(model, (torch.ones(2, 3, 12, 16),), dynamic_shapes=({2: ANY, 3: ANY},))
    assert_compiled_for(program, model, [(torch.randn(2, 3, *size),) for size in ((4, 4), (7, 5), (4, 8), (9, 13))])


def test_a_channels_last_feature_map_of_one_column():
    def image(width):
        return (torch.randn(2, 3, 8, width).to(memory_format=torch.channels_last),)

    model = nn.Sequential(nn.Conv2d(3, 4, 3, 4, 1), nn.GroupNorm(2, 4))
    program = fusewright.compile(model, image(16), dynamic_shapes=({3: ANY},))
    assert_compiled_for(program, model, map(image, (1, 2, 4, 5)))


def test_a_group_of_one_value_is_still_refused():
    program = fusewright.compile(nn.GroupNorm(2, 2), (torch.ones(1, 2, 5),), dynamic_shapes=({2: ANY},))
    with pytest.raises(ValueError, match="!= 1"):
        program(torch.ones(1, 2, 1))


def test_contiguous_copies_where_the_example_needed_no_copy():
    def model(x):
        y = x[:, 1:] * 2
        # The reshape is a view, with gaps, only for a single column.
        y[::2].reshape(-1).contiguous().add_(1)
        return y

    program = fusewright.compile(model, (torch.ones(4, 5),), dynamic_shapes=({1: ANY},))
    assert_compiled_for(program, model, [(torch.randn(4, columns),) for columns in (2, 3, 6)])


def test_pooling_keeps_a_length_dynamic():
    model = nn.MaxPool1d(3, 2, padding=1)
    program = fusewright.compile(model, (torch.ones(2, 3, 9),), dynamic_shapes=({2: Dim("length", min=1)},))
    assert_compiled_for(program, model, [(torch.randn(2, 3, length),) for length in (1, 2, 9, 20)])
    assert not program.report.fallbacks
