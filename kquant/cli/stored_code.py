"""Finds what in a model file's config would run code, before anything is built from it.

Keras 3 has a safe mode, which is used as well. Keras 2 ignores its own for `.h5` files, imports
any module that a config names, and calls any `tf.*` function.
"""

import re
from collections.abc import Iterator
from typing import Any

from kquant.importers.tfmot_wrappers import TFMOT

_CODE_CLASSES = ("Lambda", "__lambda__", "TensorFlowOpLayer", "TFSMLayer", "TorchModuleWrapper")

_KERAS2_MODULES = re.compile(
    r"(tf_)?keras(\.src)?\.(activations|constraints|engine|initializers|layers|losses|metrics"
    r"|mixed_precision|models|optimizers|regularizers)(\.\w+)*|(tf_)?keras"
)

_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|signal|__operators__)\.\w+|image\.resize\w*|broadcast_to"
    r"|cast|clip_by_value|concat|convert_to_tensor|einsum|expand_dims|fill|gather|gather_nd"
    r"|identity|one_hot|ones|ones_like|pad|range|repeat|reshape|reverse|roll|shape|slice|split"
    r"|squeeze|stack|stop_gradient|strided_slice|tensordot|tile|transpose|unstack|where|zeros"
    r"|zeros_like)"
)


def entries(config: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a config, at any depth."""
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from entries(item)


def stored_code(config: Any, is_keras2: bool) -> str | None:
    """The first thing that would run code, in words; None if there is none."""
    for entry in entries(config):
        # Keras looks a class up by either name.
        for name in filter(None, (entry.get("class_name"), entry.get("registered_name"))):
            if name in _CODE_CLASSES:
                return f"a {name.strip('_')}"
            if is_keras2 and (code := _keras2_code(entry, name)):
                return code
    return None


def _keras2_code(entry: dict[str, Any], name: str) -> str | None:
    if name in ("TFOpLambda", "SlicingOpLambda"):
        function = str(entry["config"]["function"])
        if not _ARITHMETIC.fullmatch(function):
            return f"a call of tf.{function}"
    if name in ("InstanceMethod", "InstanceProperty", "ClassMethod"):
        return f"a tensor's {name}"
    if not (module := entry.get("module")):
        return None
    if name == "function":  # It would be called with arguments from the file.
        is_harmless = module in ("keras.activations", "tf_keras.activations")
    else:
        is_harmless = bool(_KERAS2_MODULES.fullmatch(module)) or module.startswith(f"{TFMOT}.")
    return None if is_harmless and "." not in name else f"a reference to the module {module!r}"
