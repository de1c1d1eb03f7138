"""Checks an optimised model against the eager one that it was."""

import contextlib
import copy
import logging
import warnings

import pytest
import torch
import transformers
from pretrained_models import SIZES, VOCABULARY

import fusewright
from fusewright.hub import optimize
from fusewright.hub.in_place import replacement


def tiny(name, **settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    usual = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 32, "initializer_range": 0.2, **SIZES}
    return model_class(model_class.config_class(**usual | settings)).eval()


def with_twin(model, **options):
    """The model, optimised, and an eager copy."""
    eager = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without Fusewright")
        assert optimize(model, **options) is model
    return model, eager


def batch(rows, length, seed=0, *, pads_left=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
    mask = (torch.arange(length) < lengths).long()
    mask = mask.flip(1) if pads_left else mask
    tokens = torch.randint(5, len(VOCABULARY), (rows, length), generator=generator)
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_same(actual, expected):
    """For whatever a model or a pipeline returns."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif type(expected).__module__ == "transformers.cache_utils":
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, str | type | torch.dtype | torch.device | None):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def _reports():
    messages = []
    handler = logging.Handler(logging.INFO)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("fusewright.hub")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without Fusewright")
        patch.setattr(logger, "handlers", [handler])
        logger.setLevel(logging.INFO)
        yield messages
        logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def compiled(compiles=0):
    """Compiled code must answer all calls, after so many compiles."""
    twins = []
    make_twin = replacement.CompiledMethod._twin
    calls = fusewright.stats()["calls"]
    with _reports() as messages, pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(replacement.CompiledMethod, "_twin", lambda self: twins.append(None) or make_twin(self))
        yield
    assert messages == []
    assert len(twins) == compiles
    assert fusewright.stats()["calls"] > calls


@contextlib.contextmanager
def reported(reason):
    """Eager must answer, and that must be reported with this reason."""
    with _reports() as messages:
        yield
    assert messages
    assert all(reason in each for each in messages), messages
