"""A quantize-aware model trains as any Keras model does."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, quantized
from support.tiny import X, Y, are_equal, ranges, tiny_model, values

import kquant
from kquant.callbacks import Calibration, FreezeBatchNorm, FreezeRanges, Int8Export


def wrapped(model=None, optimizer=None, compile=(), **options):
    """Compiled, and with no ranges yet."""
    config = kquant.Config(**options)
    qmodel = kquant.quantize_model(model or tiny_model(), config=config)
    qmodel.compile(optimizer or keras.optimizers.SGD(0.01), "mse", **dict(compile))
    return qmodel


def fit(qmodel, *callbacks, x=X, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return qmodel.fit(x, Y[: len(x)], callbacks=list(callbacks), **options).history


def after_each_epoch(function):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: function(epoch, logs))


def statistics(qmodel):
    return qmodel.get_layer("norm").moving_mean.numpy()


@pytest.fixture(scope="module")
def trained():
    """One plain epoch, which other ways of running the same steps must match."""
    model = tiny_model()
    before, qmodel = values(model.weights), wrapped(model, compile={"jit_compile": False})
    fit(qmodel)
    return model, before, qmodel


def assert_trained_alike(expected, actual):
    np.testing.assert_allclose(ranges(actual), ranges(expected), rtol=0.02, atol=0.02)
    assert_close(expected(X), actual(X), 30)


def test_float_model_is_unchanged_and_to_float_has_the_new_weights(trained):
    model, before, qmodel = trained
    assert are_equal(before, values(model.weights))
    tuned = kquant.to_float(qmodel)
    assert [layer.name for layer in tuned.layers] == [layer.name for layer in model.layers]
    assert not are_equal(before, values(tuned.weights))
    assert_close(qmodel(X), tuned(X), 20)
    tuned.get_layer("head").bias.assign(np.full(3, 9.0))
    assert qmodel.get_layer("head").bias.numpy().max() < 9


def test_inference_moves_nothing(trained):
    qmodel = trained[2]
    before = values(qmodel.weights)
    qmodel.evaluate(X * 50, Y, verbose=0)
    qmodel.predict(X * 50, verbose=0)
    qmodel(X * 50)
    assert are_equal(before, values(qmodel.weights))


@pytest.mark.parametrize("option", [{"jit_compile": True}, {"steps_per_execution": 3}], ids=str)
def test_compile_options_change_no_value(trained, option):
    fit(qmodel := wrapped(compile=option))
    assert_trained_alike(trained[2], qmodel)


def test_inference_is_the_same_with_and_without_xla(trained):
    qmodel = trained[2]
    assert_close(qmodel(X), tf.function(qmodel, jit_compile=True)(X), 60)


def test_freezing_acts_on_a_custom_step_that_is_already_compiled():
    qmodel = wrapped()
    step = tf.function(lambda x: qmodel(x, training=True))

    def moves(x):
        before = statistics(qmodel), ranges(qmodel)
        step(x)
        after = statistics(qmodel), ranges(qmodel)
        return [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]

    assert moves(X) == [True, True]
    qmodel.freeze_batch_norm()
    assert moves(X * 2) == [False, True]
    qmodel.freeze_ranges()
    assert moves(X * 3) == [False, False]
    assert step.experimental_get_tracing_count() == 1


def test_gradient_tape_loop_equals_fit(trained):
    qmodel = wrapped()
    for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(qmodel(x, training=True) - y))
        qmodel.optimizer.apply(
            tape.gradient(loss, qmodel.trainable_weights), qmodel.trainable_weights
        )
    assert_trained_alike(trained[2], qmodel)


def test_gradient_accumulation():
    qmodel = wrapped(optimizer=keras.optimizers.SGD(0.01, gradient_accumulation_steps=2))
    before = values(qmodel.trainable_weights)
    qmodel.train_on_batch(X[:8], Y[:8])
    assert are_equal(before, values(qmodel.trainable_weights))
    qmodel.train_on_batch(X[8:16], Y[8:16])
    assert not are_equal(before, values(qmodel.trainable_weights))


def test_ranges_come_from_the_first_batch(tmp_path):
    qmodel = wrapped()
    with pytest.raises(kquant.KQuantError, match=r"never seen data.*kquant\.calibrate"):
        qmodel.export(tmp_path / "int8.pb")
    assert not any(tmp_path.iterdir())
    fit(qmodel, x=X[:8] * 100)
    seen = qmodel.get_layer("image_quantizer").ranges.numpy()
    np.testing.assert_allclose(
        [seen.min(), seen.max()], [100 * X[:8].min(), 100 * X[:8].max()], 1e-5
    )
    assert qmodel.export(tmp_path / "int8.pb").calibrated


def test_schedule_freezes_inside_a_compiled_step_and_survives_saving(tmp_path):
    qmodel, seen = wrapped(), []
    note = after_each_epoch(lambda *_: seen.append((statistics(qmodel), ranges(qmodel))))
    fit(qmodel, Calibration(X), FreezeBatchNorm(1), FreezeRanges(2), note, epochs=3)
    assert np.isfinite(qmodel.calibration_sqnr)
    (mean0, ranges0), (mean1, ranges1), (mean2, ranges2) = seen
    assert mean0.any() and are_equal([mean0, mean0], [mean1, mean2])
    assert not np.array_equal(ranges0, ranges1) and np.array_equal(ranges1, ranges2)
    qmodel.save(tmp_path / "qat.keras")
    resumed = keras.models.load_model(tmp_path / "qat.keras")
    fit(resumed, Calibration(X * 9), x=X * 3)
    assert are_equal(seen[-1], (statistics(resumed), ranges(resumed)))
    assert not are_equal(values(qmodel.source.weights), values(resumed.source.weights))
    resumed.freeze_ranges(False)
    resumed.freeze_batch_norm(False)
    fit(resumed, x=X * 3)
    assert not np.array_equal(mean2, statistics(resumed))
    assert not np.array_equal(ranges2, ranges(resumed))


def test_best_epoch_is_exported_checkpointed_and_restored(tmp_path):
    qmodel, outputs = wrapped(), []

    def script(epoch, logs):
        logs["val_loss"] = [3.0, 1.0, 2.0, float("nan"), 0.0][epoch]
        outputs.append(qmodel(X).numpy())

    export = Int8Export(tmp_path / "best.pb")
    paths = [str(tmp_path / name) for name in ("best.keras", "best.weights.h5")]
    fit(
        qmodel,
        after_each_epoch(script),
        export,
        keras.callbacks.ModelCheckpoint(paths[0], save_best_only=True),
        keras.callbacks.ModelCheckpoint(paths[1], save_best_only=True, save_weights_only=True),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        epochs=5,
    )
    assert len(outputs) == 4 and export.best == 1.0
    fresh = wrapped()
    fresh.load_weights(paths[1])
    for restored in (qmodel, keras.models.load_model(paths[0]), fresh):
        np.testing.assert_array_equal(restored(X), outputs[1])
    assert_close(outputs[1], kquant.load(export.report.path)(X), 35)


def run_epochs(qmodel, export, scores, first=0):
    """As a custom loop would. The head's bias marks each epoch's export with its number."""
    export.set_model(qmodel)
    for epoch, logs in enumerate(scores, first):
        qmodel.get_layer("head").bias.assign(np.full(3, 1000.0 * epoch))
        export.on_epoch_end(epoch, logs if isinstance(logs, dict) else {"loss": logs})
    return export


def exported_epoch(path):
    return round(float(kquant.load(path)(X).mean()) / 1000)


@pytest.fixture(scope="module")
def marked():
    return quantized(tiny_model(), X)


@pytest.mark.parametrize("name", ["best", "best.pb"])
def test_resumed_run_has_to_beat_the_export(marked, name, tmp_path):
    path = tmp_path / name
    first = run_epochs(marked, Int8Export(path), [1.0, 2.0], first=10)
    resumed = run_epochs(marked, Int8Export(path), [1.5], first=12)
    assert (exported_epoch(path), resumed.best, resumed.report) == (10, 1.0, first.report)
    run_epochs(marked, Int8Export(path), [0.5], first=13)
    run_epochs(marked, Int8Export(path), [0.7], first=11)  # From a checkpoint older than it.
    assert exported_epoch(path) == 13
    assert run_epochs(marked, Int8Export(path), [9.0], first=10).best == 9.0  # All over again.
    assert exported_epoch(path) == 10
    assert {file.name for file in tmp_path.iterdir()} == {name, f"{name}.best.json"}


def test_score_of_another_run_or_export_is_not_taken_over(marked, tmp_path):
    path = tmp_path / "best.pb"
    run_epochs(marked, Int8Export(path), [1.0])
    run_epochs(marked, Int8Export(path), [float("nan")])  # A new run, stopped before it exports.

    def resume(epoch, logs, **options):
        with pytest.warns(UserWarning, match="will replace it"):
            run_epochs(marked, Int8Export(path, **options), [logs], epoch)
        assert exported_epoch(path) == epoch

    resume(1, 2.0)
    quantized(tiny_model(), X).export(path)
    resume(2, 3.0)
    resume(3, {"mae": 4.0}, monitor="mae")
    (tmp_path / "best.pb.best.json").write_text("{")
    resume(4, {"mae": 5.0}, monitor="mae")


def test_score_survives_a_stop_between_the_note_and_the_export(marked, tmp_path, monkeypatch):
    path, move = tmp_path / "best.pb", os.replace

    def interrupted(source, target):
        if target == path:
            raise KeyboardInterrupt
        move(source, target)

    export = run_epochs(marked, Int8Export(path), [2.0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        run_epochs(marked, export, [1.0], first=1)
    assert run_epochs(marked, Int8Export(path), [3.0], first=2).best == 2.0
    assert exported_epoch(path) == 0


def test_validation_that_starts_late_is_still_what_counts(marked, tmp_path):
    scores = [{"loss": 0.9}, {"loss": 0.8, "val_loss": 2.0}, {"loss": 0.7}]
    run_epochs(marked, Int8Export(tmp_path / "best.pb"), scores)
    scores = [{"loss": 0.6}, {"loss": 0.5, "val_loss": 3.0}]
    assert run_epochs(marked, Int8Export(tmp_path / "best.pb"), scores, first=3).best == 2.0
    assert exported_epoch(tmp_path / "best.pb") == 1


def test_direction_goes_by_the_metric_and_not_by_its_output(tmp_path):
    maximizes = Int8Export(tmp_path)._maximizes
    assert all(map(maximizes, ["val_accuracy", "val_psnr", "dice", "loss_head_auc", "mean_io_u"]))
    assert not any(map(maximizes, ["val_loss", "score_mae", "dice_loss", "false_positives"]))
    with pytest.warns(UserWarning, match="Set `mode`"):
        assert not maximizes("bleu")


def test_backup_and_restore_ends_as_an_unbroken_run_does(tmp_path):
    def run(*extra):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        qmodel, schedule = wrapped(), [Calibration(X), FreezeBatchNorm(1)]
        schedule += [after_each_epoch(script), Int8Export(tmp_path / "best.pb"), backup]
        return qmodel, fit(qmodel, *schedule, *extra, epochs=3)

    def script(epoch, logs):
        logs["val_loss"] = float(epoch)

    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    unbroken, _ = run()
    with pytest.raises(InterruptedError):
        run(after_each_epoch(interrupt))
    best = (tmp_path / "best.pb").read_bytes()
    resumed, history = run()
    assert (tmp_path / "best.pb").read_bytes() == best
    assert len(history["loss"]) == 1
    np.testing.assert_allclose(ranges(resumed), ranges(unbroken), 1e-5)
    np.testing.assert_allclose(resumed(X), unbroken(X), atol=1e-5)


def test_tensorboard_gets_ranges_and_clipping_rates(tmp_path):
    qmodel = wrapped()
    kquant.calibrate(qmodel, X / 4)
    given = [keras.callbacks.TensorBoard(tmp_path), FreezeRanges()]
    qmodel.fit(X, Y, 8, 2, 0, given)
    assert len(given) == 2
    (file,) = (tmp_path / "quantizers").iterdir()
    logged = {
        (value.tag, event.step): tf.make_ndarray(value.tensor)
        for event in tf.compat.v1.train.summary_iterator(str(file))
        for value in event.summary.value
    }
    assert len(logged) == 3 * 2 * len(qmodel.simulation.quantizers)
    low, high = qmodel.get_layer("image_quantizer").limits()
    assert logged["range_low/image_quantizer", 1] == np.min(low)
    assert logged["range_high/image_quantizer", 1] == np.max(high)
    assert 0.2 < logged["clipping_rate/image_quantizer", 1] < 0.7


def test_misused_callbacks_say_how(trained, tmp_path):
    with pytest.raises(kquant.KQuantError, match="quantize_model"):
        FreezeRanges().set_model(trained[0])
    with pytest.raises(kquant.KQuantError, match="whole number"):
        FreezeBatchNorm(-1)
    with pytest.raises(kquant.KQuantError, match="`format`"):
        Int8Export(tmp_path, format="coreml")
    with pytest.raises(kquant.KQuantError, match="not a local path"):
        Int8Export("gs://bucket/best")
    with pytest.raises(kquant.KQuantError, match="choose one of"):
        run_epochs(wrapped(), Int8Export(tmp_path, monitor="accuracy"), [1.0])
    with pytest.warns(UserWarning, match="wrote nothing"):
        Int8Export(tmp_path).on_train_end()


def test_layers_frozen_before_or_after_wrapping_do_not_move():
    model = tiny_model()
    model.get_layer("conv").trainable = False
    qmodel = wrapped(model)
    qmodel.get_layer("norm").trainable = False
    qmodel.compile("adam", "mse")
    fit(qmodel)
    for name, is_still in {"conv": True, "norm": True, "head": False}.items():
        weights = (values(m.get_layer(name).weights) for m in (model, qmodel))
        assert are_equal(*weights) == is_still
    assert model.get_layer("norm").trainable


def test_get_layer_gives_quantized_outputs(trained):
    qmodel = trained[2]
    assert isinstance(qmodel.get_layer("conv"), layers.Conv2D)
    features = keras.Model(qmodel.input, qmodel.get_layer("relu").output)(X)
    assert 20 < len(np.unique(features[..., 0])) <= 256
    with pytest.raises(kquant.KQuantError, match="last layer"):
        _ = qmodel.get_layer("conv").output
    with pytest.raises(ValueError, match="No such layer"):
        qmodel.get_layer("missing")


def test_one_convolution_a_step(trained):
    step = tf.function(lambda x: trained[2](x, training=True)).get_concrete_function(X)
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    assert sum(node.op == "Conv2D" for node in nodes) == 1


def test_quantizers_of_one_shape_share_a_compiled_range_update():
    def updates(depth):
        body = [layers.Dense(4, "relu") for _ in range(depth)]
        qmodel = wrapped(keras.Sequential([keras.Input((4,)), *body]))
        step = tf.function(lambda x: qmodel(x, training=True)).get_concrete_function(X[:, 0, 0])
        names = [body.signature.name for body in step.graph.as_graph_def().library.function]
        return sum("advance" in name for name in names)

    assert 0 < updates(3) == updates(6)


@pytest.mark.parametrize(
    ("layer", "shape", "is_matmul"),
    [
        (layers.Conv2D(6, 1), (None, None, 4), True),
        (layers.Conv1D(6, 1, padding="causal", dilation_rate=2), (36, 4), True),
        (layers.Dense(6), (6, 6, 4), True),
        (layers.Conv2D(6, 1, strides=2), (6, 6, 4), False),
        (layers.DepthwiseConv2D(1), (6, 6, 4), False),
        (layers.Conv2DTranspose(6, 1), (6, 6, 4), False),
    ],
)
def test_pointwise_layers_train_as_one_matmul(layer, shape, is_matmul):
    qmodel = wrapped(keras.Sequential([keras.Input(shape), layer]))
    linear = qmodel.simulation.groups[0].linear

    @tf.function(input_signature=[tf.TensorSpec((None, *shape))])
    def both_ways(x):
        kernel = linear.kernel()
        outputs = [linear.apply(x, kernel, training) for training in (False, True)]
        assert outputs[0].shape.as_list() == outputs[1].shape.as_list()
        return [[y, *tf.gradients(tf.sin(y), [x, kernel])] for y in outputs]

    assert_close(*both_ways(X.reshape(-1, *(length or 6 for length in shape))), 90)
    graph = both_ways.get_concrete_function().graph
    assert any(op.type == "MatMul" for op in graph.get_operations()) == is_matmul


def test_live_batch_norm_matches_keras():
    model = tiny_model()
    qmodel, gradients = wrapped(model), []
    for each in (model, qmodel):
        weights = [each.get_layer("conv").kernel, *each.get_layer("norm").trainable_weights]
        with tf.GradientTape() as tape:
            y = each(X + 1, training=True)
            loss = tf.reduce_mean(tf.square(y - Y))
        gradients.append([y, *tape.gradient(loss, weights)])
    assert_close(*gradients, 20)
    assert_close(*(values(m.get_layer("norm").weights) for m in (model, qmodel)), 35)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_with_float32_ranges(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    try:
        model = tiny_model()
    finally:
        keras.config.set_dtype_policy("float32")
    qmodel = wrapped(model)
    losses = fit(qmodel, epochs=4)["loss"]
    assert losses[-1] < losses[0]
    assert {variable.dtype for variable in qmodel.simulation.variables.values()} == {
        "float32",
        "int8",
    }
    assert qmodel.export(tmp_path / "int8.pb").agreement_sqnr > 30


def test_teacher_needs_no_labels_and_is_not_trained():
    model = tiny_model()
    before, qmodel = values(model.weights), quantized(model, X, weight_bits=3)
    count = len(qmodel.weights)
    qmodel.compile(keras.optimizers.Adam(1e-3), teacher=model)
    qmodel.freeze_batch_norm()
    losses = qmodel.fit(X, batch_size=8, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert are_equal(before, values(model.weights)) and len(qmodel.weights) == count
    with pytest.raises(kquant.KQuantError, match="`teacher` must be"):
        qmodel.compile(teacher="model.keras")


def test_named_inputs_and_outputs_train_by_name():
    inputs = {"b": keras.Input((4,), name="b"), "a": keras.Input((2,), name="a")}
    outputs = {"z": layers.Dense(3)(inputs["b"]), "y": layers.Dense(1)(inputs["a"])}
    qmodel = wrapped(keras.Model(inputs, outputs))
    qmodel.compile("sgd", {"z": "mse", "y": "mae"})
    x = {"a": X[:, 0, 0, :2], "b": X[:, 1, 1]}
    history = qmodel.fit(x, {"y": Y[:, :1], "z": Y}, verbose=0, callbacks=[Calibration(x)]).history
    assert history.keys() == {"loss", "y_loss", "z_loss"}


@pytest.mark.parametrize("is_back_in_float", [False, True])
def test_a_base_that_was_frozen_learns_once_it_is_unfrozen(is_back_in_float):
    base = tiny_model()
    base.name, base.trainable = "base", False
    model = wrapped(keras.Sequential([keras.Input(X.shape[1:]), base, layers.Dense(3)]))
    model = kquant.to_float(model) if is_back_in_float else model
    model.get_layer("base").trainable = True
    model.compile("adam", "mse")
    fit(model)
    assert not np.array_equal(
        *(m.get_layer("conv").kernel for m in (base, model.get_layer("base")))
    )


def test_a_teacher_adds_to_a_subclass_s_own_loss():
    class Penalized(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 100.0 + 0 * keras.ops.sum(y_pred)

    model = Penalized([keras.Input(X.shape[1:]), layers.Dense(3)])
    qmodel = quantized(model, X)
    qmodel.compile(teacher=model)
    assert 100 < qmodel.evaluate(X, verbose=0) < 100.01
