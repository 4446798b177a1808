"""Which of several training processes writes files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras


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
