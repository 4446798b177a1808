"""One export is right on every CPU. oneDNN can be told to act as an older one."""

import numpy as np
import pytest
from keras import layers
from support import assert_close, conv, model_of, quantized, run_python
from support.tiny import X, tiny_model

import kquant
from kquant.runtime import session

SERVE = """
import sys, numpy as np, tensorflow as tf
exports, results = sys.argv[1:]
for name in ("default", "reduced"):
    print("serving", name, flush=True)
    model = tf.saved_model.load(f"{exports}/{name}")
    np.savez(f"{results}/{name}.npz", *model.serve(np.load(f"{exports}/x.npy")))
"""


def every_kernel(x):
    """Signed and unsigned inputs to each kind of kernel, and a fused sum."""
    unsigned = conv(32, activation="relu")(x)
    signed = layers.DepthwiseConv2D(3, padding="same")(conv(32)(unsigned))
    added = layers.ReLU()(conv(32)(signed) + unsigned)
    return [added, layers.Dense(16)(layers.Flatten()(added))]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Inputs and weights near full scale, where 16-bit sums saturate."""
    folder, generator = tmp_path_factory.mktemp("cpus"), np.random.default_rng(0)
    model = model_of((6, 6, 16), every_kernel)
    for kernel in (weight for weight in model.weights if weight.name == "kernel"):
        kernel.assign(generator.choice([-0.1, 0.1, 0.098], kernel.shape))
    x = generator.uniform(0.7, 1, (8, 6, 6, 16)).astype("float32")
    np.save(folder / "x.npy", x)
    expected = {}
    for name in ("default", "reduced"):
        qmodel = quantized(model, x, reduce_range=name == "reduced")
        qmodel.export(folder / name)
        expected[name] = qmodel(x)
    return folder, expected


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"},
        {"TF_ENABLE_ONEDNN_OPTS": "0"},
    ],
    ids=str,
)
def test_plain_tensorflow_gives_the_simulated_answers(exports, env, tmp_path):
    folder, expected = exports
    log = run_python(SERVE, folder, tmp_path, env={**env, "ONEDNN_VERBOSE": "1"})
    for name, outputs in expected.items():
        assert_close(outputs, list(np.load(tmp_path / f"{name}.npz").values()), 40)
    lines = log.split("serving reduced")[1].splitlines()
    assert sum(",convolution," in line and ":s8" in line.replace("_", ":") for line in lines) >= 3


def test_tensorflow_without_the_kernels_points_to_other_formats(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "op_def_registry", {})
    qmodel = quantized(tiny_model(), X)
    assert np.isfinite(qmodel(X, training=True)).all()
    for path in ("int8", "int8.pb"):
        with pytest.raises(kquant.KQuantError, match=r"ONNX.*LiteRT"):
            qmodel.export(tmp_path / path)
    assert not any(tmp_path.iterdir())
    with pytest.raises(kquant.KQuantError, match=r"ONNX.*LiteRT"):
        kquant.load(exports[0] / "default")
