"""`tf.function` for code that is traced for many shapes on purpose."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def traced(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `tf.function`, but with no AutoGraph and no warnings about retracing."""
    polymorphic = tf.function(function, autograph=False, **options)
    return lambda *args: polymorphic.get_concrete_function(*args)(*args)
