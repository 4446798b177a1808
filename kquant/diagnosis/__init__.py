"""Where a quantized model loses accuracy, and the least float that wins it back."""

from kquant.diagnosis.comparing import compare
from kquant.diagnosis.results import Comparison
from kquant.diagnosis.rows import LayerNoise, OutputNoise
from kquant.diagnosis.tuning import autotune

__all__ = ["Comparison", "LayerNoise", "OutputNoise", "autotune", "compare"]
