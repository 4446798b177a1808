"""Below 8 bits, a finer scale that clips a channel's largest weights loses less."""

import numpy as np

_LOG_SCALES = np.linspace(0, -1.2, 13, dtype=np.float32)


def best_log_scales(scaled: np.ndarray, importance: np.ndarray, limit: float) -> np.ndarray:
    """For each column, the logarithm of the scale with the least squared error.

    Args:
        scaled: The weights over the scale that clips nothing, one column for each scale.
        importance: The weight of each one's squared error.
    """
    errors = [
        np.sum(
            importance * np.square(scaled - np.clip(np.rint(scaled / gain), -limit, limit) * gain),
            0,
        )
        for gain in np.exp(_LOG_SCALES)
    ]
    return _LOG_SCALES[np.argmin(errors, 0)]
