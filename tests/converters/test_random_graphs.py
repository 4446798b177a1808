"""Random layer graphs, in a child process so that a crash is a failure that names its seed."""

import pytest
from support import run_python

CHECK = (
    "import sys; from support import random_graphs; random_graphs.check_all(map(int, sys.argv[1:]))"
)

NOISY_SEED = 277


def check_seeds(seeds):
    assert run_python(CHECK, *seeds).split()[-1] == str(seeds[-1])


def test_random_graphs():
    check_seeds(range(40))


@pytest.mark.sweep
@pytest.mark.parametrize("start", range(0, 2000, 250))
def test_many_random_graphs(start):
    check_seeds([seed for seed in range(start, start + 250) if seed != NOISY_SEED])


@pytest.mark.sweep
@pytest.mark.xfail(
    strict=True, reason="it matches the reference, but batch norm magnifies two faint channels"
)
def test_the_noisy_graph():
    check_seeds([NOISY_SEED])
