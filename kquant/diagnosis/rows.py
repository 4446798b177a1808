"""The rows of a comparison."""

from dataclasses import dataclass

Table = tuple[tuple[str, ...], list[tuple[str, ...]]]


@dataclass(frozen=True)
class OutputNoise:
    """One output against the float model's.

    Attributes:
        sqnr: In dB; None if the output is not a float.
        agreement: The share of equal answers: the argmax of the last axis, or the value itself
            if it is not a float. None for a single float.
    """

    name: str
    sqnr: float | None
    agreement: float | None


@dataclass(frozen=True)
class LayerNoise:
    """One input, fused group or other layer whose result is rounded.

    Attributes:
        layer: The name for a `Rule`; a group goes by its first layer.
        sqnr: In dB, of its output with the whole model quantized.
        clipping_rate: The share of its output beyond the qparams; None if that is not rounded.
        sensitivity: In dB, of the model's outputs with this layer alone quantized. Lower is
            worse. None if only its readers round its output.
        noise_share: Its share of the noise that all layers make alone.
        work: Multiply-accumulates for one sample, or output elements if it has none.
    """

    layer: str
    ops: str
    precision: str
    sqnr: float
    clipping_rate: float | None
    sensitivity: float | None
    noise_share: float
    work: int
