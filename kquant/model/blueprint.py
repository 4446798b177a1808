"""All that a quantize-aware model is built from."""

from dataclasses import dataclass
from typing import Any

import keras

from kquant.backend.trace import Trace
from kquant.core import Config, Plan
from kquant.planner import plan
from kquant.tracing import Decisions, Judge, trace


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A file stores the decisions, the plan and the config, and the trace follows from them.

    Attributes:
        is_stored: It was read from a file, and not planned by this kquant.
    """

    trace: Trace
    decisions: Decisions
    plan: Plan
    config: Config
    is_stored: bool = True

    @staticmethod
    def of(source: keras.Model, inputs: Any, config: Config, judge: Judge) -> "Blueprint":
        """Trace and plan `source`."""
        traced, decisions = trace(source, inputs, judge)
        return Blueprint(
            traced, decisions, plan(traced.graph, traced.origins, config), config, False
        )
