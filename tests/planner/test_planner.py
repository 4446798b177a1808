"""The planner on graphs that are written by hand, with no Keras."""

from kquant.core import Config, Graph, Node, Rule, Tensor, ops
from kquant.core.config import Origin
from kquant.planner import plan

WINDOW = ops.Window((3, 3), (1, 1), (1, 1), "same")
CONV = ops.Linear("conv", (3, 3, 8, 8), WINDOW)
POINTWISE = ops.Linear("conv", (1, 1, 8, 8), ops.Window.pointwise(2))
NORM, RELU = ops.Affine(is_batch_norm=True), ops.Activation("relu")


def planned(*nodes, shape=(None, 6, 6, 8), outputs=None, **options):
    """Each node is (output, op, *inputs). The input is "x". Returns the steps and the specs."""
    tensors = {name: Tensor(shape) for name in ("x", *(node[0] for node in nodes))}
    made = tuple(Node(name, op, tuple(inputs), (name,)) for name, op, *inputs in nodes)
    graph = Graph(made, tensors, ("x",), outputs or (made[-1].output,))
    result = plan(graph, [Origin((node.name,)) for node in made], Config(**options))
    return {s.nodes: s for s in result.steps}, {spec.tensor: spec for spec in result.quantizers}


def test_a_residual_block_is_one_group_that_shares_its_scales():
    steps, specs = planned(
        ("a", CONV, "x"), ("r", RELU, "a"), ("b", CONV, "r"), ("n", NORM, "b"),
        ("sum", ops.Add(), "r", "n"), ("y", RELU, "sum"), ("z", CONV, "y"),
    )  # fmt: skip
    assert list(steps) == [("a", "r"), ("b", "n", "sum", "y"), ("z",)]
    fused = steps["b", "n", "sum", "y"]
    assert (fused.pre_add, fused.residual) == ("n", "r")
    assert (specs["n"].role, specs["n"].follows, specs["y"].follows) == ("observed", "r", "r")
    assert specs["y"].bounds == (0, None)


def test_a_tensor_with_two_readers_ends_its_group():
    steps, _ = planned(("a", CONV, "x"), ("n", NORM, "a"), outputs=("a", "n"))
    assert list(steps) == [("a",), ("n",)]


def test_only_a_padding_reader_constrains_the_zero_point():
    for reader, zero_point in ((CONV, "tensor"), (POINTWISE, "channel")):
        assert planned(("y", reader, "x"))[1]["x"].zero_point == zero_point
    _, specs = planned(("s", ops.Activation("swish"), "x"), ("y", CONV, "s"))
    assert specs["s"].zero_point == "tensor"


def test_a_move_that_mixes_channels_needs_one_scale():
    for axes, uniform in (((0, 2, 1, 3), False), ((0, 3, 2, 1), True)):
        nodes = ("a", CONV, "x"), ("t", ops.Transpose(axes), "a"), ("y", CONV, "t")
        assert planned(*nodes)[1]["a"].uniform == uniform


def test_a_float_rule_splits_the_int8_region():
    nodes = ("a", CONV, "x"), ("b", CONV, "a"), ("c", CONV, "b")
    steps, specs = planned(*nodes, rules=[Rule("b", mode="float")])
    assert [step.mode for step in steps.values()] == ["static", "float", "static"]
    assert specs["b"].role == "shared"


def test_the_cost_model_skips_a_small_layer_unless_it_is_forced():
    dense = ("y", ops.Linear("dense", (8, 8)), "x")
    for options, skipped in (
        ({}, True),
        ({"force_int8": True}, False),
        ({"target": "onnx"}, False),
    ):
        assert planned(dense, shape=(None, 8), **options)[1]["x"].skipped == skipped
