"""GPTQ on plain arrays."""

import numpy as np

from kquant.calibration.gptq import gptq


def problem(correlation, blocks=2, inputs=70, outputs=5):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((blocks, 2000, inputs))
    x += correlation * generator.standard_normal((blocks, 2000, 4)) @ generator.random((4, inputs))
    kernel = generator.uniform(-6, 6, (blocks, inputs, outputs))
    return x, kernel, np.ones_like(kernel), x.transpose(0, 2, 1) @ x / 2000


def test_correlated_inputs_let_errors_cancel():
    x, kernel, scales, hessian = problem(correlation=5)
    errors = [
        np.square(x @ (kernel - q)).mean()
        for q in (np.rint(kernel), gptq(kernel, scales, hessian, 7))
    ]
    assert errors[1] < errors[0] / 4


def test_independent_inputs_round_to_nearest():
    _, kernel, scales, hessian = problem(correlation=0)
    np.testing.assert_array_equal(
        gptq(kernel, scales / 2, hessian * np.eye(70), 127), np.rint(2 * kernel)
    )


def test_results_are_whole_and_within_the_limit_even_for_dead_inputs():
    _, kernel, scales, hessian = problem(correlation=5)
    hessian[:, :3] = hessian[:, :, :3] = 0
    qvalues = gptq(kernel, scales, hessian, 3)
    np.testing.assert_array_equal(qvalues, np.clip(np.rint(qvalues), -3, 3))
    assert np.abs(qvalues).max() == 3
