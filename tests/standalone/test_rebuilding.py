"""A new build in a folder whose library this process has already loaded."""

import numpy as np
import pytest
import torch
from built import built

import fusewright


def test_a_new_build_with_the_same_weights_does_not_run_as_the_old_one(tmp_path):
    x = np.ones(3, np.float32)
    sine, cosine = (fusewright.compile(each, torch.ones(3)) for each in (torch.sin, torch.cos))
    for _ in range(2):
        np.testing.assert_allclose(built(sine, tmp_path).load()(x), np.sin(x), rtol=1e-6)
    module = built(cosine, tmp_path)
    with pytest.raises(module.Error, match="a new build needs a new process or another folder"):
        module.load()
