"""Distributed training: how replicas agree on ranges, and which worker writes files."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import keras
import tensorflow as tf

T = TypeVar("T")


def is_chief(model: keras.Model) -> bool:
    """False only on the other workers of a multi-worker strategy that the model was made under."""
    return bool(model.distribute_strategy.extended.should_checkpoint)


@contextmanager
def destination(model: keras.Model, path: Path) -> Iterator[Path]:
    """`path` on the chief; on any other worker, a path that is thrown away.

    Every worker does the work, so all get the same report or the same error, and none is left
    waiting for one that has stopped.
    """
    if is_chief(model):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, f"export{path.suffix}")


def is_replicated() -> bool:
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def widest_of_replicas(ranges: tf.Tensor) -> tf.Tensor:
    """The lowest lows and highest highs that any replica saw."""
    if not is_replicated():
        return ranges
    every = tf.distribute.get_replica_context().all_gather(ranges[None], axis=0)
    return tf.stack([tf.reduce_min(every[:, 0], 0), tf.reduce_max(every[:, 1], 0)])


def outside_strategy(make: Callable[[], T]) -> T:
    """Make something whose variables are not mirrored. A strategy's scope ends at its thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result() if tf.distribute.has_strategy() else make()


def per_replica(loss: tf.Tensor) -> tf.Tensor:
    """A replica's share of a loss, since the optimizer adds the replicas' gradients."""
    return loss / tf.distribute.get_strategy().num_replicas_in_sync
