import pytest

from random_programs.compare import check
from random_programs.generate import Program


@pytest.mark.parametrize("seed", range(100))
def test_random_program_matches_eager(seed):
    check(Program(seed))
