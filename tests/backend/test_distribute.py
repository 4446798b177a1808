"""Replicas end with the ranges that one replica gets from the same global batches."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf
from support import assert_close, run_python
from support.tiny import X, Y, ranges, tiny_model

import kquant

# The last sample of each batch is the widest, so a replica that kept to itself would differ.
WIDE = X * np.tile(np.linspace(0.5, 3, 8, dtype="float32"), 4)[:, None, None, None]


def wrapped():
    qmodel = kquant.quantize_model(tiny_model())
    qmodel.freeze_batch_norm()
    qmodel.compile(keras.optimizers.SGD(1e-3), "mse")
    return qmodel


def fit(qmodel, *callbacks):
    qmodel.fit(WIDE, Y, batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks))
    return qmodel


def on_two_cpus(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        qmodel = wrapped()
    fit(qmodel, kquant.callbacks.Int8Export(f"{folder}/int8"), keras.callbacks.TensorBoard(folder))
    np.save(f"{folder}/ranges.npy", ranges(qmodel))
    for variable in qmodel.get_layer("relu_quantizer").weights:
        if variable.name != "clipped":
            np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))
    with strategy.scope():
        kquant.calibrate(qmodel, X)
        fit(qmodel, kquant.callbacks.Calibration(X))
        qmodel.export(f"{folder}/in_scope.pb")
    assert_close(qmodel(X), kquant.load(f"{folder}/in_scope.pb")(X), 30)
    with strategy.scope():
        qmodel.compile(
            teacher=keras.Sequential([kquant.to_float(qmodel), keras.layers.Rescaling(2.0)])
        )
    # The student gives half of what the teacher does, so the noise is a quarter of the signal.
    assert abs(qmodel.evaluate(X, verbose=0) - 0.25) < 0.05


def as_worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    with strategy.scope():
        qmodel = wrapped()
        qmodel.optimizer.build(qmodel.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(qmodel(x, training=True) - y)) / 2
        weights = qmodel.trainable_weights
        qmodel.optimizer.apply(tape.gradient(loss, weights), weights)

    run = tf.function(lambda x, y: strategy.run(step, (x, y)))
    for x, y in zip(np.split(WIDE, 8)[index::2], np.split(Y, 8)[index::2], strict=True):
        run(x, y)
    np.save(f"{folder}/ranges{index}.npy", ranges(qmodel))
    assert qmodel.export(f"{folder}/direct{index}").agreement_sqnr > 30
    callback = kquant.callbacks.Int8Export(f"{folder}/best{index}.pb")
    callback.set_model(qmodel)
    callback.on_epoch_end(0, {"loss": 1.0})
    # Neither may leave while the other still needs the cluster.
    strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), None)


def free_addresses(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    for server in servers:
        server.close()
    return addresses


def start(function, folder, env=None):
    code = f"import sys, test_distribute; test_distribute.{function.__name__}(sys.argv[1])"
    run_python(code, folder, env=env, timeout=120)


def assert_as_one_replica(export, *files):
    alone = fit(wrapped())
    for file in files:
        np.testing.assert_allclose(np.load(file), ranges(alone), rtol=1e-4, atol=1e-5)
    assert_close(alone(X), kquant.load(export)(X), 30)


def test_two_logical_cpus(tmp_path):
    start(on_two_cpus, tmp_path)
    assert_as_one_replica(tmp_path / "int8", tmp_path / "ranges.npy")
    assert any((tmp_path / "quantizers").iterdir())


def test_two_workers_agree_and_only_the_chief_exports(tmp_path):
    cluster = {"worker": free_addresses(2)}

    def work(index):
        task = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        start(as_worker, tmp_path, {"TF_CONFIG": json.dumps(task), "no_grpc_proxy": "127.0.0.1"})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"ranges0.npy", "ranges1.npy", "direct0", "best0.pb", "best0.pb.best.json"}
    assert_as_one_replica(tmp_path / "direct0", *tmp_path.glob("*.npy"))
