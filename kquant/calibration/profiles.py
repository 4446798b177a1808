"""Channel profiles: how much finer than its tensor's widest channel each channel's scale is.

A scale fitted to a channel's own range rounds best, but clips what calibration did not see, and
a channel that seldom fires has shown little. So a channel gets a fine scale only as far as its
rounding error matters: each is widened until it adds a set amount of noise to the outputs.

`slack` is that amount, over the mean that channels add at their own ranges. At 0 every channel
has its own range, and at infinity all have the widest.
"""

import math
from collections.abc import Mapping

import numpy as np

from kquant.layers.fake_quantize import FakeQuantize


def channel_profiles(
    quantizers: Mapping[str, FakeQuantize], sensitivities: Mapping[str, np.ndarray], slack: float
) -> dict[str, np.ndarray]:
    """The profile of each family, by its first member's tensor."""
    roots = {tensor: q for tensor, q in quantizers.items() if q.family.members[0] is q}
    if math.isinf(slack):
        return {tensor: np.ones(root.channels, np.float32) for tensor, root in roots.items()}
    shares = {tensor: root.shares().numpy() for tensor, root in roots.items()}
    noise = {}  # What each channel would add at the widest scale.
    for tensor, root in roots.items():
        members = [member for member in root.family.members if member.site.tensor in sensitivities]
        if members:
            noise[tensor] = np.mean([_widest(m) ** 2 * sensitivities[m.site.tensor] for m in members], 0)
    tightest = [noise[tensor] * shares[tensor] ** 2 for tensor in noise]
    allowance = slack * np.concatenate(tightest).mean() if tightest else 0.0
    profiles = {tensor: np.sqrt(share) for tensor, share in shares.items()}
    for tensor in noise:
        affordable = np.sqrt(allowance / np.maximum(noise[tensor], max(allowance, 1e-300)))
        profiles[tensor] = np.maximum(shares[tensor], affordable).astype(np.float32)
    return profiles


def _widest(quantizer: FakeQuantize) -> float:
    return float(np.diff(quantizer.ranges.numpy(), axis=0).max())
