"""Keras-native int8 quantization: wrap a model, calibrate or fine-tune it, and export it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from kquant.config import Config, Rule
from kquant.errors import KQuantError

if TYPE_CHECKING:
    from kquant import callbacks, layers
    from kquant.bridge.tfmot import from_tfmot
    from kquant.calibration import calibrate
    from kquant.diagnosis import autotune, compare
    from kquant.exporting import export
    from kquant.loading import load
    from kquant.model import QuantizedModel
    from kquant.reports import summary
    from kquant.wrapping import quantize_model, to_float

__version__ = "0.3.0"

__all__ = [
    "Config",
    "KQuantError",
    "QuantizedModel",
    "Rule",
    "autotune",
    "calibrate",
    "callbacks",
    "compare",
    "export",
    "from_tfmot",
    "layers",
    "load",
    "quantize_model",
    "summary",
    "to_float",
]

# TensorFlow takes seconds to import, so these names load on first use.
_HOMES = {
    "QuantizedModel": "model",
    "autotune": "diagnosis",
    "calibrate": "calibration",
    "compare": "diagnosis",
    "export": "exporting",
    "from_tfmot": "bridge.tfmot",
    "load": "loading",
    "quantize_model": "wrapping",
    "summary": "reports",
    "to_float": "wrapping",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"kquant.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"kquant.{name}")
    raise AttributeError(f"module 'kquant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _register_with(keras: Any) -> None:
    """Let `keras.models.load_model` find our classes, whichever package was imported first."""

    def loader(name: str, home: str) -> type:
        def from_config(config: dict[str, Any]) -> Any:
            return getattr(import_module(home), name).from_config(config)

        return type(name, (), {"from_config": staticmethod(from_config)})

    homes = {
        "kquant>QuantizedModel": "kquant",
        "QuantizedModel": "kquant",  # An `.h5` file names its model by the bare class name.
        "kquant>FakeQuantize": "kquant.layers",
        "kquant>Annotate": "kquant.layers",
        "kquant>KeepStructure": "kquant.bridge.structure",
    }
    for key, home in homes.items():
        keras.saving.get_custom_objects().setdefault(key, loader(key.removeprefix("kquant>"), home))

    def keras2_hard_sigmoid(x: Any) -> Any:
        return import_module("kquant.bridge.keras2_layers").keras2_hard_sigmoid(x)

    keras.saving.register_keras_serializable("kquant")(keras2_hard_sigmoid)


register_post_import_hook(_register_with, "keras")
