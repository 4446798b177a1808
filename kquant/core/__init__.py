"""The types that every stage shares. Nothing here imports TensorFlow or Keras."""

from kquant.core.config import Config, Rule
from kquant.core.errors import KQuantError, first_line
from kquant.core.graph import Edit, Graph, Node, Shape, Tensor
from kquant.core.interface import Interface, Runner, TensorSpec, pack
from kquant.core.plan import Plan, QuantizerSpec, Step
from kquant.core.qparams import QMAX, QMID, QParams, Range
