"""Long service: many threads, many calls and many models, with right answers and flat memory.

Each runs in a process of its own, where a crash or a deadlock fails one test and memory is quiet.
"""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from keras import layers
from models import samples
from support import assert_close, conv, model_of, quantized, run_python

import kquant

BATCHES = (1, 2, 5, 8)


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def residual(x):
    x = conv(16, activation="relu")(x)
    return layers.ReLU()(conv(16)(x) + x)


def with_cluster(x):
    return conv(16, 1)(conv(16, activation="swish")(residual(x)))


def compiled_by_xla(x):
    return conv(16, 1)(conv(64, activation="swish")(x))


def with_lstm(x):
    return layers.Dense(4)(layers.LSTM(8)(layers.Reshape((4, -1))(with_cluster(x))))


def served(body, folder, **options):
    model = model_of((8, 8, 8), body)
    x = samples(model, max(BATCHES))
    qmodel = quantized(model, x, **options)
    qmodel.export(folder)
    return kquant.load(folder), x, np.asarray(qmodel(x))


def hammer(calls):
    with tempfile.TemporaryDirectory() as folder:
        models = [served(body, f"{folder}/{body.__name__}") for body in (with_cluster, with_lstm)]

    def call(index):
        loaded, x, expected = models[index % 2]
        size = BATCHES[index // 2 % len(BATCHES)]
        rows = (index + np.arange(size)) % len(x)
        assert_close(expected[rows], loaded(x[rows]), 30)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(800)))  # Each thread fills its own kernel caches.
        before = megabytes()
        list(pool.map(call, range(calls)))
        growth = megabytes() - before
        assert growth < 30, growth
    print(f"threads grew {growth:.1f} MB")


def vary_the_scale():
    with tempfile.TemporaryDirectory() as folder:
        loaded, x, expected = served(residual, folder, mode="dynamic")
    for index in range(1200):  # A kernel cache keyed by range would grow with each call.
        if index == 200:
            before = megabytes()
        loaded(x * (1 + index / 100))
    growth = megabytes() - before
    assert growth < 10, growth
    assert_close(expected, loaded(x), 30)
    print(f"dynamic mode grew {growth:.1f} MB")


def load_and_drop(count, rounds, body=residual):
    """Kernels are cached by shape, so a later model could be handed an earlier one's weights."""
    model = model_of((8, 8, 8), lambda x: layers.Dense(256)(layers.Flatten()(body(x))))
    x = samples(model, 4)
    qmodel, generator, exports = quantized(model, x), np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            for weight in qmodel.source.weights:
                weight.assign(generator.permuted(weight.numpy()))
            path = f"{folder}/{index}{'.pb' if index % 4 else ''}"
            qmodel.export(path)
            exports.append((path, np.asarray(qmodel(x))))
        for path, _ in exports[:3] * 2:  # The allocator's arenas for new threads fill once.
            kquant.load(path)(x)
        usage = []
        for path, expected in exports * rounds:
            assert_close(expected, kquant.load(path)(x), 30)
            if len(usage) or path == exports[count // 2][0]:
                usage.append(megabytes())
    growth = usage[-1] - usage[0]
    assert growth < 15, usage
    print(f"loading grew {growth:.1f} MB")


def in_new_process(calls, timeout):
    printed = run_python(f"from test_endurance import *; {calls}", timeout=timeout)
    print(printed)
    return printed.count("grew")


def test_threads_dynamic_ranges_and_reloading():
    assert in_new_process("hammer(400); vary_the_scale(); load_and_drop(3, 3)", 240) == 3


@pytest.mark.sweep
def test_ten_thousand_calls_from_eight_threads():
    assert in_new_process("hammer(10_000)", 600) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("body", ["residual", "compiled_by_xla"])
def test_two_hundred_models_of_one_shape(body):
    assert in_new_process(f"load_and_drop(200, 1, {body})", 1200) == 1
