"""Random layer graphs, in a child process so that a crash is a failure that names its seed."""

import pytest
from support import run_python

CHECK = "import random_graphs, sys; random_graphs.check_all(range(*map(int, sys.argv[1:])))"


def check_seeds(start, stop):
    assert run_python(CHECK, start, stop).split()[-1] == str(stop - 1)


def test_random_graphs():
    check_seeds(0, 40)


@pytest.mark.sweep
@pytest.mark.parametrize("start", range(0, 2000, 250))
def test_many_random_graphs(start):
    check_seeds(start, start + 250)
