"""Turns any Keras model into a flat graph of the ops that kquant understands."""

from kquant.tracing.tracer import Trace, trace

__all__ = ["Trace", "trace"]
