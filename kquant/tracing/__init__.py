"""Turns any Keras model into a flat graph of the ops that kquant understands."""

from kquant.tracing.decisions import Decisions, Judge, Replay
from kquant.tracing.proof import Trial, proven_trace
from kquant.tracing.tracer import trace

__all__ = ["Decisions", "Judge", "Replay", "Trial", "proven_trace", "trace"]
