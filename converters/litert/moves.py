"""Finds the moves that XNNPACK can run, by moving a tensor that holds each element's place."""

import math

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant import ops
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value
from kquant.graph import Graph, Node, Shape

_EXACT_IN_FLOAT = 2**24


def does_nothing(graph: Graph, node: Node) -> bool:
    """Whether a float layer hands on its input, as a "linear" activation does."""
    types = [graph.tensors[tensor] for tensor in (*node.inputs, *node.outputs)]
    is_unary = len(node.inputs) == len(node.outputs) == 1 and types[0].shape == types[1].shape
    if not (isinstance(node.op, ops.Opaque) and is_unary):
        return False
    spec = tf.TensorSpec(types[0].shape, types[0].dtype)
    traced = tf.function(node.op.function, autograph=False).get_concrete_function(spec)
    return {op.type for op in traced.graph.get_operations()} <= {"Placeholder", "Identity"}


def known_move(file: File, op: ops.Move, x: Value, shape: Shape) -> Value | None:
    """A reshape, a depth-to-space or a nearest upsampling; None for any other move."""
    if op.is_reshape and shape.count(None) <= 1:
        return kernels.reshape(file, x, shape)
    if not len(x.dims) == len(shape) == 4 or None in (*x.dims[1:], *shape[1:]):
        return None
    before, after = ([length or 2 for length in dims] for dims in (x.dims, shape))
    block = after[1] // before[1]
    if block < 2 or after[:3] != [before[0], before[1] * block, before[2] * block]:
        return None
    copies = after[3] * block**2 // before[3]
    if copies * before[3] != after[3] * block**2 or math.prod(before) > _EXACT_IN_FLOAT:
        return None
    places = np.arange(math.prod(before), dtype=np.float32).reshape(before)
    expected = tf.nn.depth_to_space(np.tile(places, copies), block)
    if not np.array_equal(op.function(tf.constant(places)), expected):
        return None
    if copies > 1:
        x = kernels.concat(file, [x] * copies, x.like((*x.dims[:3], before[3] * copies)))
    return file.add("DEPTH_TO_SPACE", [x], x.like(shape), schema.DepthToSpaceOptionsT(block))
