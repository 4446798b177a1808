"""The LiteRT export, on the real runtime."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers
from models import samples
from support import PLAIN, assert_close, conv, headed, integer_graph, model_of, quantized, reference

import kquant
from kquant.converters.ir import IntLinear
from kquant.converters.litert.flatbuffer import operator_name
from kquant.core import ops
from kquant.core.metrics import sqnr
from kquant.exporting.verification import Check

KERNELS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


class Exported:
    """A written file, as LiteRT sees it."""

    def __init__(self, qmodel, path, **options):
        qmodel.export(path, **options)
        self.path, self.run = path, kquant.load(path)
        self.interpreter = Interpreter(str(path))
        self.interpreter.allocate_tensors()
        self.tensors = {t["index"]: t for t in self.interpreter.get_tensor_details()}
        every = self.interpreter._get_ops_details()
        self.delegates = [op for op in every if op["op_name"] == "DELEGATE"]
        self.ops = [op for op in every if op["op_name"] != "DELEGATE"]
        self.counts = Counter(op["op_name"] for op in self.ops)
        self.model = schema.ModelT.InitFromPackedBuf(path.read_bytes())

    def assert_delegated_whole(self):
        (delegate,) = self.delegates
        graph = self.model.subgraphs[0]
        made = {tensor for op in self.ops for tensor in op["outputs"]}
        assert not made.intersection(delegate["inputs"])
        assert set(delegate["outputs"]) == set(graph.outputs)

    def assert_integer_inside(self):
        """Floats go no further than the input's conversion, and the last layer's result."""
        assert self.counts["QUANTIZE"] == 1
        floats = [op for op in self.ops if self.tensors[op["outputs"][0]]["dtype"] == np.float32]
        assert sum(op["op_name"] in KERNELS for op in floats) == 1
        assert {op["op_name"] for op in floats} <= {"MUL", "ADD", "DEQUANTIZE", "PAD", *KERNELS}
        assert len(floats) <= 7

    def assert_int8_weights(self, qmodel):
        """Each kernel is stored as int8, and no float constant is as large as the largest."""
        sizes = [
            node.op.weights.size
            for node in integer_graph(qmodel).nodes
            if isinstance(node.op, IntLinear) and np.ptp(node.op.weights.astype(int))
        ]
        stored = {schema.TensorType.INT8: [0], schema.TensorType.FLOAT32: [0]}
        for tensor in self.model.subgraphs[0].tensors:
            if self.model.buffers[tensor.buffer].data is not None and tensor.type in stored:
                stored[tensor.type].append(int(np.prod(tensor.shape)))
        assert sum(stored[schema.TensorType.INT8]) >= sum(sizes)
        assert max(stored[schema.TensorType.FLOAT32]) < max(sizes)
        assert all(code.customCode is None for code in self.model.operatorCodes)


@pytest.fixture
def export(tmp_path):
    return lambda qmodel, **options: Exported(qmodel, tmp_path / "model.tflite", **options)


def checked(export, model, loss=3, **options):
    """Export `model`. The file may be `loss` dB further from float than the simulation is."""
    x = samples(model, 16, length=16)
    qmodel = quantized(model, x, **options)
    file = export(qmodel)
    outputs = (keras.tree.flatten(run(x)) for run in (model, qmodel, file.run))
    for exact, simulated, actual in zip(*outputs, strict=True):
        assert actual.shape == exact.shape
        assert sqnr(exact, actual) >= min(sqnr(exact, simulated), 35) - loss
    return qmodel, file


def residual_net(x):
    x = layers.ZeroPadding2D(3)(x)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(conv_relu(x, 7, 2, "valid")))
    for _ in range(2):
        x = layers.ReLU()(x + conv(16, 1)(conv_relu(x)))
    return layers.Dense(10)(layers.GlobalAveragePooling2D()(conv(16, 1, strides=2)(x)))


def conv_relu(x, size=3, strides=1, padding="same"):
    return conv(16, size, strides=strides, padding=padding, activation="relu")(x)


def mobile_net(activation, gate):
    def body(x):
        x = models.conv_block(x, 8, activation=activation, strides=2)
        for _ in range(2):
            y = layers.DepthwiseConv2D(3, padding="same")(models.conv_block(x, 24, 1, activation))
            y = layers.Activation(activation)(layers.BatchNormalization()(y))
            squeezed = conv(8, 1, activation=activation)(
                layers.GlobalAveragePooling2D(keepdims=True)(y)
            )
            x += models.conv_block(y * conv(24, 1, activation=gate)(squeezed), 8, 1, None)
        return conv(4, 1)(x)

    return model_of((16, 16, 3), body)


@pytest.mark.parametrize(
    "build",
    [
        lambda: model_of((32, 32, 3), residual_net),
        lambda: models.unet(16, 8),
        lambda: models.audio_net(256, 8),
    ],
    ids=["resnet", "unet", "audio"],
)
def test_cnns_are_integer_and_delegated_whole(export, build):
    qmodel, file = checked(export, build())
    file.assert_integer_inside()
    file.assert_delegated_whole()
    file.assert_int8_weights(qmodel)


@pytest.mark.parametrize("names", [("swish", "sigmoid"), ("hard_swish", "hard_sigmoid")])
def test_gated_cnns_are_integer_and_delegated_whole(export, names):
    qmodel, file = checked(export, mobile_net(*names))
    file.assert_integer_inside()
    integer = export(qmodel, integer_io=True)
    assert all(tensor["dtype"] != np.float32 for tensor in integer.tensors.values())
    for written in (file, integer):
        written.assert_delegated_whole()
        written.assert_int8_weights(qmodel)


@pytest.mark.filterwarnings("ignore:Not calibrated")
def test_deeplab_takes_pixels(export):
    model = models.deeplab(32, 8)
    qmodel, file = checked(export, model)
    guessed = kquant.quantize_model(model, config=kquant.Config(default_range=(-6, 6)))
    for written in (file, export(guessed)):
        written.assert_delegated_whole()
        assert written.interpreter.get_input_details()[0]["dtype"] == np.uint8
        assert not written.counts["CAST"]
    file.assert_int8_weights(qmodel)


def test_pixels_with_a_zero_point_for_each_channel_pad_with_real_zeros(export):
    def body(x):
        x = keras.ops.cast(x, "float32") - np.float32([40, 117, 200])
        return conv()(conv(activation="relu")(x * np.float32([0.01, 0.02, 0.03])))

    qmodel, file = checked(export, model_of((6, 6, 3), body, dtype="uint8"))
    graph = integer_graph(qmodel)
    assert any(t.qparams and not t.qparams.has_one_zero_point for t in graph.tensors.values())
    file.assert_delegated_whole()


def test_encoder_has_int8_matmuls_between_float_layers(export):
    qmodel, file = checked(export, models.encoder(32, 256, 1))
    matmuls = [op for op in file.ops if op["op_name"] == "FULLY_CONNECTED"]
    assert [file.tensors[op["inputs"][1]]["dtype"] for op in matmuls[:-1]] == [np.int8] * 6
    file.assert_int8_weights(qmodel)


def every_kernel(x):
    x = layers.DepthwiseConv2D(3, depth_multiplier=2)(conv(groups=2, activation="relu")(x))
    x = layers.Conv2DTranspose(8, 3, 2, padding="same")(conv(dilation_rate=2)(x))
    x = layers.Conv1D(8, 3, padding="causal")(layers.Reshape((-1, 8))(x))
    return layers.Dense(4)(x)


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights_only"])
def test_each_mode_exports_each_kind_of_kernel(export, mode):
    model = model_of((6, 6, 4), every_kernel)
    qmodel, file = checked(export, model, loss=3 if mode == "static" else 0.2, mode=mode)
    file.assert_int8_weights(qmodel)
    if mode == "dynamic":
        # All but the grouped and the depthwise conv.
        kernels = [op for op in file.ops if op["op_name"] in KERNELS]
        assert sum(file.tensors[op["inputs"][1]]["dtype"] == np.int8 for op in kernels) == 4


def test_float_mode_is_exact(export):
    model = model_of((6, 6, 4), lambda x: layers.Dense(3, "softmax")(conv()(x)))
    x = samples(model, 3)
    assert_close(model(x), export(quantized(model, mode="float")).run(x), 100)


@pytest.mark.parametrize(
    "name", ["relu6", "sigmoid", "tanh", "elu", "gelu", "leaky_relu", "hard_sigmoid"]
)
def test_activations_between_convs_are_integer(export, name):
    def body(x):
        x = conv()(x)
        return conv()(layers.Activation(name)(x) * x)

    checked(export, model_of((8, 8, 4), body))[1].assert_integer_inside()


@pytest.mark.parametrize(
    "move",
    [
        lambda: layers.UpSampling2D(2),
        lambda: layers.UpSampling2D((1, 3)),
        lambda: layers.Permute((3, 1, 2)),
        lambda: layers.Cropping2D(1),
        lambda: lambda x: keras.ops.flip(x, 1),
        lambda: lambda x: keras.ops.tile(x, (1, 2, 1, 2)),
    ],
    ids=["upsample", "stretch", "permute", "crop", "flip", "tile"],
)
def test_moves_run_on_codes(export, move):
    model = model_of((6, 6, 4), lambda x: conv()(move()(conv(activation="relu")(x))))
    checked(export, model)[1].assert_integer_inside()


def with_channels_unlike(body):
    """A quantized model with channels of very different widths, some of them mostly negative."""
    model = model_of((8, 8, 4), headed(lambda x: conv(size=1)(body(conv(16, name="first")(x)))))
    kernel, _ = model.get_layer("first").get_weights()
    gains, bias = np.geomspace(0.2, 8, 16), np.tile([0, -4], 8)
    model.get_layer("first").set_weights([kernel * gains, bias])
    x = samples(model, 32)
    qmodel = quantized(model, x, **PLAIN)
    for quantizer in qmodel.simulation.quantizers.values():
        quantizer.refit(quantizer.finest_equalization())
    return qmodel, x


def error_in_steps(file, qmodel, x, channels=slice(None)):
    """The last conv's input against the reference's: the root mean square in planned steps."""
    graph = integer_graph(qmodel)
    tensor = [node for node in graph.nodes if isinstance(node.op, IntLinear)][-2].input
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    plain = Interpreter(
        str(file.path),
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=True,
    )
    plain.get_signature_runner()(**{file.run.interface.inputs[0].name: x})
    last = [op for op in file.ops if op["op_name"] in KERNELS][-2]
    expected = reference.run(graph, [x])[tensor][..., channels].astype(float)
    actual = plain.get_tensor(last["inputs"][0])[..., channels].astype(float)
    expected, actual = (qvalues - qvalues.mean((0, 1, 2)) for qvalues in (expected, actual))
    gain = np.sum(expected * actual) / np.sum(actual**2)  # The file may use a wider qparams.
    return np.sqrt(np.mean(np.square(expected - gain * actual)))


@pytest.mark.parametrize("name", ["swish", "hard_swish"])
def test_an_integer_swish_keeps_narrow_channels_fine(export, name, monkeypatch):
    monkeypatch.setattr(Check, "verdicts", lambda *_: [])  # Or the check could put it in float.
    qmodel, x = with_channels_unlike(layers.Activation(name))
    file = export(qmodel)
    file.assert_integer_inside()
    assert error_in_steps(file, qmodel, x) < 5


def test_a_gate_that_is_seldom_open_leaves_the_others_their_levels(export):
    def body(x):
        gate = conv(16, 1)(layers.GlobalAveragePooling2D(keepdims=True)(x))
        return x * keras.ops.sigmoid(gate)

    qmodel, x = with_channels_unlike(body)
    product = next(n for n in qmodel.simulation.graph.nodes if isinstance(n.op, ops.Multiply))
    equalization = qmodel.simulation.quantizers[product.output].equalization
    equalization.assign(equalization * np.float32([*[1] * 15, 0.02]))
    file = export(qmodel)
    file.assert_integer_inside()
    assert error_in_steps(file, qmodel, x, slice(15)) < 3


@pytest.mark.parametrize("shape", [(3, 4), (7, 7), (14, 15), (27, 31), (701,)])
def test_a_mean_is_within_a_step(export, shape):
    def body(x):
        pool = layers.GlobalAveragePooling2D if len(shape) == 2 else layers.GlobalAveragePooling1D
        return layers.Dense(8, name="same")(pool()(layers.Dense(8)(x)))

    model = model_of((*shape, 4), body)
    model.get_layer("same").set_weights([np.eye(8), np.zeros(8)])
    x = samples(model, 16)
    x += np.random.default_rng(0).normal(0, 0.3, (16, *[1] * len(shape), 4)).astype("float32")
    qmodel = quantized(model, x, target="litert")
    graph, file = integer_graph(qmodel), export(qmodel)
    file.assert_integer_inside()
    file.assert_delegated_whole()
    steps = graph.qparams(graph.producer(graph.outputs[0]).input).scale
    errors = (file.run(x) - reference.run(graph, [x])[graph.outputs[0]]) / steps
    assert np.sqrt(np.mean(errors**2)) < 1


def test_the_scales_in_the_file_are_ours(export):
    model = model_of((8, 8, 8), headed(lambda x: conv()(layers.DepthwiseConv2D(3)(conv_relu(x)))))
    qmodel = quantized(model, target="litert", channel_scales=False)
    graph, file = integer_graph(qmodel), export(qmodel)
    nodes = [node for node in graph.nodes if isinstance(node.op, IntLinear)]
    kernels = [op for op in file.ops if op["op_name"] in KERNELS]
    for node, op in zip(nodes[:-1], kernels[:-1], strict=True):
        x, weights, _, y = (file.tensors[index] for index in (*op["inputs"], *op["outputs"]))
        for tensor, qparams in ((x, graph.qparams(node.input)), (y, graph.qparams(node.output))):
            assert tensor["quantization"] == (qparams.scale[0], qparams.zero_point[0] - 128)
        scales = weights["quantization_parameters"]["scales"] * x["quantization"][0]
        np.testing.assert_allclose(scales, node.op.scale, rtol=1e-6)
        stored = file.interpreter.get_tensor(weights["index"])
        axis = 2 if node.op.linear.kind == "depthwise" else 3
        np.testing.assert_array_equal(np.moveaxis(stored, 0, axis), node.op.weights)


@pytest.mark.parametrize(("size", "padding"), [(3, "same"), (4, "same"), (5, "valid"), (1, "same")])
def test_channel_profiles_fold_within_one_step(export, size, padding):
    def body(x):
        x = conv(size=size, strides=2, padding=padding)(x * np.float32([0.1, 1, 5]))
        return layers.Dense(8, name="same")(layers.BatchNormalization()(x))

    model = model_of((10, 12, 3), body)
    model.get_layer("same").set_weights([np.eye(8), np.zeros(8)])
    x = samples(model, 32)
    qmodel = quantized(model, x, target="litert")
    graph = integer_graph(qmodel)
    steps = graph.qparams(graph.producer(graph.outputs[0]).input).scale
    errors = np.abs(export(qmodel).run(x) - reference.run(graph, [x])[graph.outputs[0]]) / steps
    assert errors.max() < 1.01
    assert errors.mean() < 0.05


def test_dead_and_extreme_channels_stay_within_xnnpack_limits(export):
    def body(x):
        x = conv(name="first", activation="relu")(x)
        x = x + conv(name="faint")(x)
        return conv()(layers.Concatenate()([x, conv(name="dead", activation="relu")(x)]))

    model = model_of((8, 8, 4), body)
    kernel, bias = model.get_layer("first").get_weights()
    gains = np.float32([0, 1e-12, 1e-6, 1, 1, 1, 1, 30])
    model.get_layer("first").set_weights([kernel * gains, bias * (gains != 0)])
    model.get_layer("faint").set_weights([w * 1e-9 for w in model.get_layer("faint").get_weights()])
    model.get_layer("dead").bias.assign(np.full(8, -1e4))
    checked(export, model)[1].assert_delegated_whole()


def test_the_plain_kernels_agree_with_xnnpack(export):
    model = mobile_net("swish", "sigmoid")
    x = samples(model, 4)
    file = export(quantized(model))
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    plain = Interpreter(str(file.path), experimental_op_resolver_type=resolver)
    (y,) = plain.get_signature_runner()(**{file.run.interface.inputs[0].name: x}).values()
    assert_close(file.run(x), y, 25)


def two_way_model():
    inputs = {name: keras.Input((None, None, 3), name=name) for name in ("left eye", "größe")}
    x = conv(activation="relu")(inputs["left eye"]) + conv()(inputs["größe"])
    scores = layers.Dense(3)(layers.GlobalAveragePooling2D()(x))
    maps = layers.UpSampling2D()(conv(strides=2)(x))
    return keras.Model(inputs, {"scores": scores, "maps": conv()(maps), "again": scores})


def test_names_and_unknown_sizes_are_kept(export):
    model = two_way_model()
    qmodel, file = checked(export, model)
    signature = file.interpreter.get_signature_list()["serving_default"]
    assert set(signature["inputs"]) == {spec.name for spec in qmodel.interface.inputs}
    assert set(signature["outputs"]) == {spec.name for spec in qmodel.interface.outputs}
    for details in file.interpreter.get_input_details():
        assert details["shape_signature"].tolist() == [-1, -1, -1, 3]
    for batch, length in ((1, 17), (5, 14), (2, 32)):
        x = samples(model, batch, length=length)
        assert_close(qmodel(x), file.run(x), 25)


def test_threads_and_failed_calls_do_not_disturb_each_other(export):
    model = two_way_model()
    run = export(quantized(model)).run
    batches = [samples(model, 1 + seed % 4, seed, length=16) for seed in range(24)]
    expected = [run(x) for x in batches]
    with pytest.raises(kquant.KQuantError, match="cannot run on inputs of shape"):
        run({**batches[0], "größe": np.zeros((1, 5, 7, 3), "float32")})
    with ThreadPoolExecutor(4) as pool:
        assert_close(expected, list(pool.map(run, batches)), np.inf)


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
def test_integer_io(export, activation):
    def body(x):
        x = conv(activation="relu")(layers.Rescaling(0.5, -1)(x))
        return layers.Dense(4, activation)(layers.Flatten()(x))

    model = model_of((6, 6, 3), body)
    x = samples(model, 32)
    file = export(quantized(model, x), integer_io=True)
    ends = file.interpreter.get_input_details() + file.interpreter.get_output_details()
    assert [details["dtype"] for details in ends] == [np.int8, np.int8]
    assert np.float32 not in {tensor["dtype"] for tensor in file.tensors.values()}
    assert file.run(x).dtype == np.float32
    assert_close(model(x), file.run(x), 28)


def detector(x):
    maps = [x := conv(activation="relu")(x), conv(strides=2, activation="relu")(x)]
    boxes, scores = (
        layers.Concatenate(1)([layers.Reshape((-1, n))(conv(2 * n)(each)) for each in maps])
        for n in (4, 3)
    )
    return [keras.ops.clip(boxes, -1, 1), layers.Softmax()(scores), keras.ops.sigmoid(scores)]


def test_a_detector_with_integer_io_has_no_floats(export):
    model = model_of((8, 8, 3), detector)
    x = samples(model, 32)
    file = export(quantized(model, x), integer_io=True)
    assert np.float32 not in {tensor["dtype"] for tensor in file.tensors.values()}
    assert_close(model(x), file.run(x), 28)


def test_operators_state_their_lowest_versions(export):
    def versions(model, **options):
        codes = export(quantized(model), **options).model.operatorCodes
        return {(operator_name(code), code.version) for code in codes}

    assert versions(model_of((32, 32, 3), residual_net), integer_io=True) == {
        *(("CONV_2D", 3), ("DEPTHWISE_CONV_2D", 3), ("FULLY_CONNECTED", 4)),
        *(("ADD", 2), ("PAD", 2), ("MAX_POOL_2D", 2), ("RESHAPE", 1)),
    }
    wide = model_of((6, 6, 8), lambda x: layers.Dense(300)(layers.Flatten()(conv(groups=2)(x))))
    assert versions(wide) >= {("CONV_2D", 6), ("FULLY_CONNECTED", 9), ("DEQUANTIZE", 2)}


def test_integer_io_needs_ranges(export):
    model = model_of((6, 6, 3), lambda x: layers.LayerNormalization(name="norm")(conv()(x)))
    with pytest.raises(kquant.KQuantError, match="needs a range for output 'norm'"):
        export(quantized(model), integer_io=True)


def test_a_layer_without_builtin_ops_is_named(export):
    def body(x):
        x = layers.LayerNormalization()(conv()(x))
        return conv()(layers.Lambda(lambda x: tf.roll(x, 2, 1), name="turn")(x))

    with pytest.raises(kquant.KQuantError, match="'turn' has no form in LiteRT's built-in ops"):
        export(quantized(model_of((6, 6, 3), body)))


def test_control_flow_is_spliced(export):
    def body(x):
        return layers.Dense(4)(layers.LSTM(8)(layers.Dense(8)(x)))

    model = model_of((5, 4), body, batch_size=2)
    x = samples(model, 2)
    qmodel = quantized(model, x)
    assert_close(qmodel(x), export(qmodel).run(x), 30)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "other.tflite").write_bytes(b"not a flatbuffer")
    with pytest.raises(kquant.KQuantError, match="not a kquant export"):
        kquant.load(tmp_path / "other.tflite")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "MobileNetV3Large", "EfficientNetB0"])
def test_applications(export, name):
    model = models.application(name)
    x = samples(model, 8)
    if name == "MobileNetV3Large":  # Unit noise would vanish in its own rescaling of pixels.
        x = 127.5 + 40 * x
        models.settled(model, x)
    qmodel = quantized(model, x, force_int8=True)  # Deep random nets are chaotic.
    file = export(qmodel)
    file.assert_integer_inside()
    file.assert_delegated_whole()
    file.assert_int8_weights(qmodel)
    assert sqnr(model(x), file.run(x)) >= sqnr(model(x), qmodel(x)) - 3
    integer = export(qmodel, integer_io=True)
    integer.assert_delegated_whole()
    assert np.float32 not in {tensor["dtype"] for tensor in integer.tensors.values()}


@pytest.mark.parametrize(
    "middle", [layers.GlobalMaxPooling2D(), layers.UpSampling2D(interpolation="bilinear")]
)
def test_a_classifier_of_pixels_has_no_float_tensor_under_integer_io(export, middle):
    def body(x):
        x = middle(conv(activation="relu")(layers.Rescaling(1 / 255)(x)))
        return layers.Dense(3, "softmax")(layers.Flatten()(x))

    model = model_of((6, 6, 3), body, dtype="uint8")
    x = models.samples(model, 32)
    file = export(quantized(model, x), integer_io=True)
    assert np.float32 not in {tensor["dtype"] for tensor in file.interpreter.get_tensor_details()}
    assert_close(model(x), file.run(x), 30)


def test_floats_that_remain_under_integer_io_are_named(export):
    model = model_of((6, 6, 3), lambda x: conv()(layers.LayerNormalization()(conv()(x))))
    with pytest.warns(UserWarning, match="still computes in float, in .*RSQRT"):
        export(quantized(model), integer_io=True)
