"""Keras 2 (`tf_keras`) and tensorflow-model-optimization models, brought into Keras 3.

Importing tfmot changes what `tf.keras` means. So its objects are known by their class names,
and it is imported only to read a file that holds them.
"""

from kquant.importers.keras2 import as_keras3
from kquant.importers.structure import preserving

__all__ = ["as_keras3", "preserving"]
