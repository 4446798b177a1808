"""Says what pruning kept, and how close the result is to the original."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from kquant.backend.data import Batch
from kquant.backend.inference import infer
from kquant.backend.trace import Trace
from kquant.core import Node
from kquant.core.metrics import OutputError, to_decibels, worst_ratio
from kquant.core.terminal import decibels, table

_FEWEST_HELD = 4
"""Fewer samples do not show how the outputs vary, which the noise is set against."""


def layer_table(readers: Sequence[Node], masks: Mapping[str, np.ndarray]) -> str:
    counts = [(node.name, masks[node.output].sum(), masks[node.output].size) for node in readers]
    rows = [(name, kept, had, f"{kept / had:.0%}") for name, kept, had in counts]
    return table(("Layer", "Channels", "Of", "Kept"), rows)


def agreement(trace: Trace, pruned: keras.Model, batches: Sequence[Batch]) -> str:
    """A sentence about `batches`, which the pruning has not seen."""
    count = sum(len(batch[0]) if trace.interface.has_batch_axis else 1 for batch in batches)
    if count < _FEWEST_HELD:
        return (
            "There are too few samples to measure its agreement with the original, and it may fit "
            "only those. Pass 128 or more."
        )
    errors, same = [OutputError() for _ in trace.graph.outputs], []
    for batch in batches:
        outputs = trace.reference(batch), infer(pruned, trace.interface, batch)
        for error, want, got in zip(errors, *outputs, strict=True):
            if want.shape == got.shape:  # A detector may find other numbers of boxes.
                error.add(want, got)
                if want.dtype.kind == "f" and want.ndim > 1 and want.shape[-1] > 1:
                    same.append(np.ravel(want.argmax(-1) == got.argmax(-1)))
    noise = (
        f"an SQNR of {decibels(to_decibels(ratio))}"
        if (ratio := worst_ratio(errors))
        else "no error"
    )
    answers = f", and {np.mean(np.concatenate(same)):.1%} of the same answers" if same else ""
    return f"Before training, on {count} held-out samples, it has {noise}{answers}."
