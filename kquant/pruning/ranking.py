"""Orders the units of each group by what the outputs lose without them.

A unit's score is its first-order Taylor term, E[(sum of g * (x - mean))^2] over its channels in all
its readers, where g is the gradient of a random projection of the outputs. Refitting restores the
part of a channel that the others predict. So a pivoted Cholesky factorization of the scores and
their correlations gives the order, and what each unit adds to those before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.linalg.lapack import dpstrf

from kquant.backend.data import Batch
from kquant.backend.trace import Trace
from kquant.calibration.sensitivity import output_gradients
from kquant.calibration.statistics import on_batches
from kquant.calibration.weights.hessian import Hessian
from kquant.core import KQuantError, Node, ops
from kquant.pruning.channels import Channels

_ROWS = 2048
"""Sampled from each batch for the correlations."""
_UNIQUE = 0.1
"""The least share of a channel that counts as its own, since few samples overstate correlations."""
_MOST_CORRELATED = 4096
"""A wider group goes by its scores alone."""


@dataclass(frozen=True)
class Ranking:
    """One group's units, best first. `losses[k]` is the outputs' noise if only `k` stay."""

    units: np.ndarray
    losses: np.ndarray


def rank(trace: Trace, channels: Channels, batches: Iterable[Batch]) -> list[Ranking | None]:
    """None for a group that no gradient reaches."""
    readers = [node for node in channels.readers if channels.units[node.input].any()]
    hessians = {
        node.input: Hessian(ops.Linear("dense", (len(channels.units[node.input]), 1)))
        for node in readers
    }
    measure = on_batches(
        trace, partial(_scores, trace, channels, readers, hessians, tf.Variable(0))
    )
    scores = np.array([measure(batch) for batch in batches], np.float64).sum(0)
    if broken := [node.name for node in readers if not hessians[node.input].is_finite()]:
        raise KQuantError(
            f"The model gives NaN or infinity before {broken[0]!r}. Drop or repair the samples "
            "that hold those, and check that the data is preprocessed as in training."
        )
    moments = {tensor: _shrunk(hessian) for tensor, hessian in hessians.items()}
    # Where no bias can take over a channel's mean, the mean is in its score. Any other channel
    # with a mean predicts that part, so constant channels must not each count in full.
    for tensor in {node.input for node in readers if not channels.readers[node]}:
        mean = hessians[tensor].mean()
        moments[tensor] += mean.swapaxes(1, 2) * mean
    return [_ranking(group, scores[group], channels, moments) for group in channels.groups]


def _shrunk(hessian: Hessian) -> np.ndarray:
    """The covariance, nearer to its diagonal the fewer rows it has seen for each channel."""
    covariance = hessian.covariance()
    own = min(_UNIQUE + 4 * covariance.shape[-1] / float(hessian.count), 1)
    return covariance * np.where(np.eye(covariance.shape[-1]), 1, np.float32(1 - own))


def _scores(
    trace: Trace,
    channels: Channels,
    readers: Sequence[Node],
    hessians: dict[str, Hessian],
    batch_count: tf.Variable,
    inputs: list[tf.Tensor],
) -> tf.Tensor:
    seed, read = batch_count.assign_add(1), {}
    values: dict[str, tf.Tensor] = {}

    def tapped(node: Node, operands: Sequence[tf.Tensor]) -> Any:
        read[node] = tf.identity(operands[0])  # So that it gets this reader's gradient alone.
        return trace.calls[node]([read[node]])

    taps: Any = {node: partial(tapped, node) for node in readers}
    watched = {*hessians, *trace.scored}
    replace(trace, calls={**trace.calls, **taps}).run(inputs, watched, values.__setitem__)
    for tensor, hessian in hessians.items():
        hessian.add(values[tensor], _ROWS, seed)
    gradients = output_gradients([values[y] for y in trace.scored], list(read.values()), seed)
    size = tf.shape(inputs[0])[0] if trace.interface.has_batch_axis else 1
    terms, units = [], []
    for (node, x), gradient in zip(read.items(), gradients, strict=True):
        if channels.readers[node]:
            x -= tf.reshape(hessians[node.input].running_mean(), [-1])[: x.shape[-1]]
        products = x * (np.nan if gradient is None else tf.convert_to_tensor(gradient))
        rows = tf.reduce_sum(products, range(1, x.shape.rank - 1))
        count = tf.shape(rows)[0]  # A reshape may have spread each sample over several rows.
        terms.append(tf.math.unsorted_segment_sum(rows, tf.range(count) * size // count, size))
        units.append(channels.units[node.input])
    by_channel = tf.transpose(tf.concat(terms, 1))
    by_unit = tf.math.unsorted_segment_sum(by_channel, np.concatenate(units), channels.count)
    return tf.reduce_sum(by_unit**2, 1)


def _ranking(
    group: np.ndarray, scores: np.ndarray, channels: Channels, moments: dict[str, np.ndarray]
) -> Ranking | None:
    if not np.isfinite(scores).all():
        return None
    order, gains = np.argsort(-scores, kind="stable"), -np.sort(-scores)
    if len(group) <= _MOST_CORRELATED and scores.any():
        found = (_correlation(group, channels.units[x], m) for x, m in moments.items())
        correlations = [each for each in found if each is not None] or [np.eye(len(group))]
        weighted = np.mean(correlations, 0) * np.sqrt(np.outer(scores, scores))
        np.fill_diagonal(weighted, scores)
        factor, pivots, rank, _ = dpstrf(weighted, lower=True)
        order, gains = pivots - 1, np.square(np.tril(factor)).sum(0)
        gains[rank:] = 0
    return Ranking(group[order], np.append(np.cumsum(gains[::-1])[::-1], 0))


def _correlation(group: np.ndarray, units: np.ndarray, blocks: np.ndarray) -> np.ndarray | None:
    """Between the group's units in one tensor; None unless that has one channel of each."""
    places = np.flatnonzero(np.isin(units, group))
    if len(places) != len(group):
        return None
    block, place = np.divmod(places[np.argsort(units[places])], blocks.shape[-1])
    moments = blocks[block[:, None], place[:, None], place] * (block[:, None] == block)
    scale = np.sqrt(np.maximum(np.diag(moments), 1e-30))
    return np.clip(np.nan_to_num(moments / scale / scale[:, None]), -1, 1)
