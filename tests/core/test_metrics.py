"""The measure of error, and the search for what to blame."""

import numpy as np
import pytest
from scipy.special import softmax

from kquant.core.blame import culprits
from kquant.core.metrics import OutputError

RANDOM = np.random.default_rng(0)
Y, NOISE = RANDOM.standard_normal((2, 64, 8)).astype("float32")


def measured(exact, approximate):
    return OutputError().add(exact, approximate).sqnr


def test_even_noise_reads_as_it_is_in_any_batches():
    error = OutputError()
    for part in np.split(np.arange(64), 4):
        error.add(Y[part], (Y + NOISE / 100)[part])
    assert error.sqnr == pytest.approx(measured(Y, Y + NOISE / 100))
    assert error.sqnr == pytest.approx(40, abs=1.5)
    assert measured(Y, Y) == np.inf


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (1, -1e4), (0, 1e6)])
def test_large_or_constant_channels_hide_no_ruined_one(scale, offset):
    exact = np.concatenate([Y[:, :7] * scale + offset, Y[:, 7:]], 1)
    assert measured(exact, exact * np.float32([1] * 7 + [0])) < 3


def test_a_ruined_row_shows_too():
    exact = RANDOM.standard_normal((16, 3, 24)) * [[1000], [10], [0.5]]
    assert measured(exact, np.round(exact / 20) * 20) < 3


@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, -np.inf])
def test_masked_entries_do_not_count_unless_the_mask_is_lost(fill):
    mask = np.where(RANDOM.random(Y.shape) < 0.3, fill, 0).astype("float32")
    assert measured(Y / 2 + mask, Y / 2 + NOISE / 6 + mask) == pytest.approx(9.5, abs=2)
    assert measured(Y / 2 + mask, Y / 2) < 3


def test_rare_classes_and_dead_channels_raise_no_alarm():
    logits = 3 * RANDOM.standard_normal((16, 1000)) - np.arange(1000) / 20
    assert (
        measured(softmax(logits, 1), softmax(logits + RANDOM.normal(0, 0.1, logits.shape), 1)) > 25
    )
    shifted = Y - np.float32([0] * 6 + [2.2, 9])
    assert measured(np.maximum(shifted, 0), np.maximum(shifted + NOISE / 50, 0)) > 25


def test_whole_numbers_and_text_go_by_agreement():
    answers = np.arange(400) % 7
    assert (
        measured(answers, answers)
        == measured(np.array(["é"]), np.array(["é".encode()], object))
        == np.inf
    )
    assert 20 < measured(answers, answers + (np.arange(400) < 12)) < 40
    assert measured(answers, 0 * answers) < 3


def test_nan_counts_only_where_the_exact_value_is_finite():
    broken = np.where(Y > 1, np.nan, Y)
    assert measured(Y, broken) < 0 < measured(broken, Y)


def test_culprits_are_found_in_few_trials():
    trials = []

    def is_cured(aside):
        trials.append(aside)
        return aside >= {3, 700}

    assert culprits(range(1000), is_cured) == {3, 700}
    assert len(trials) < 45
    assert culprits(range(1000), is_cured, most=1) is None
    assert culprits("abc", lambda aside: bool(aside)) == {"c"}
