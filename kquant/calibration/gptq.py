"""GPTQ: each weight's rounding error is made up for by those after it.

Inputs are correlated, so a later weight can stand in for most of an earlier one's error.
This form of the method needs a Cholesky factor of the Hessian, and no inverse.
"""

import numpy as np

DAMPING = 0.05
"""Added to each input's variance, as a share of it, against correlations that are only chance."""

_RUN = 32
"""Rows between matrix products."""


def gptq(
    kernel: np.ndarray, scales: np.ndarray, covariance: np.ndarray, limit: float
) -> np.ndarray:
    """Integer weights whose outputs are closest to those of `kernel`.

    Args:
        kernel: (blocks, inputs, outputs)
        scales: What one integer step is worth, for each weight.
        covariance: (blocks, inputs, inputs)
    """
    variance = np.einsum("bii->bi", covariance)
    # The costliest errors go first, while there are most weights left to absorb them.
    order = np.argsort(-variance * np.square(scales).mean(-1), axis=1, kind="stable")
    block = np.arange(len(kernel))[:, None]
    feedback = _feedback(covariance[block[..., None], order[..., None], order[:, None]])
    kernel, scales = kernel[block, order], scales[block, order]
    qvalues, errors = np.empty_like(kernel), np.empty_like(kernel)
    for start in range(0, kernel.shape[1], _RUN):
        run = slice(start, start + _RUN)
        wanted = kernel[:, run] + feedback[:, run, :start] @ errors[:, :start]
        for row in range(start, start + wanted.shape[1]):
            recent = feedback[:, row, None, start:row] @ errors[:, start:row]
            rounded = np.rint((wanted[:, row - start] + recent[:, 0]) / scales[:, row])
            qvalues[:, row] = np.minimum(np.maximum(rounded, -limit), limit)
            errors[:, row] = kernel[:, row] - qvalues[:, row] * scales[:, row]
    return qvalues[block, np.argsort(order, axis=1)]


def _feedback(covariance: np.ndarray) -> np.ndarray:
    """[b, i, j]: how much of row j's error row i takes on."""
    variance = np.maximum(np.einsum("bii->bi", covariance), 0)
    deviation = np.sqrt(variance + 1e-6 * variance.mean(1, keepdims=True) + 1e-30)
    correlation = np.clip(covariance / deviation[:, None] / deviation[..., None], -1, 1)
    np.einsum("bii->bi", correlation)[:] = 1 + DAMPING
    upper = np.linalg.cholesky(correlation[:, ::-1, ::-1])[:, ::-1, ::-1] * deviation[..., None]
    return np.ascontiguousarray((upper / np.einsum("bii->bi", upper)[:, None]).transpose(0, 2, 1))
