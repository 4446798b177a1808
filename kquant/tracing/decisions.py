"""The choices that shape a trace. A new model has them judged; a stored one has them replayed.

So a better tracer changes no stored model. A rule that keeps more in float belongs in `Judge`,
where a replay does not see it. One that recognizes more needs no care: what was float stays so.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from kquant.backend.calls import Call
from kquant.backend.keras_internals import RecordedCall
from kquant.core import Graph, Node
from kquant.tracing import recognize
from kquant.tracing.activations import NamedActivation, Probe, find_activations
from kquant.tracing.unroll import Unrolled, check_unrolled, unroll


@dataclass(frozen=True)
class Decisions:
    """What a trace chose.

    Attributes:
        fallbacks: Why each call that stayed a float fallback did, by its key.
        activations: The tensors that are a known activation of an earlier one.
        tied_masks: A ReversibleEmbedding's mask is traced. Format 1 lost it.
    """

    fallbacks: Mapping[str, str]
    activations: Mapping[str, NamedActivation]
    tied_masks: bool


class Judge:
    """Decides by looking at the model.

    Args:
        disproven: The keys of calls, and the activations' tensors, that must stay as they are.
    """

    tied_masks = True

    def __init__(self, disproven: Container[str] = ()) -> None:
        self._disproven = disproven

    def float_reason(self, key: str, call: RecordedCall) -> str | None:
        """Why the call stays in float whatever its class; None to recognize or open it."""
        if key in self._disproven:
            return "its traced form does not compute what it does"
        if recognize.always_trains(call):
            return "the model calls it with `training=True`, even at inference"
        return recognize.obstacle(call)

    def open(self, call: RecordedCall) -> Unrolled:
        """One level of a block. Raises UnrollError if it has to stay whole."""
        unrolled = unroll(call)
        check_unrolled(call, unrolled)
        return unrolled

    def activations(
        self, graph: Graph, calls: Mapping[Node, Call]
    ) -> Mapping[str, NamedActivation]:
        found = find_activations(graph, calls, Probe())
        return {tensor: named for tensor, named in found.items() if tensor not in self._disproven}


class Replay(Judge):
    """Decides as an earlier trace did."""

    def __init__(self, decisions: Decisions) -> None:
        self._decisions, self.tied_masks = decisions, decisions.tied_masks

    def float_reason(self, key: str, call: RecordedCall) -> str | None:
        return self._decisions.fallbacks.get(key)

    def open(self, call: RecordedCall) -> Unrolled:
        return unroll(call)

    def activations(
        self, graph: Graph, calls: Mapping[Node, Call]
    ) -> Mapping[str, NamedActivation]:
        return self._decisions.activations
