"""A quick subset of keras.applications. `benchmarks/sweep.py` does every family at full size."""

import keras
import pytest
from models import settled
from support import train_and_export


@pytest.mark.parametrize(
    ("name", "last_layer"),
    [
        ("DenseNet121", "conv2_block2_concat"),
        ("EfficientNetB0", "block2b_add"),
        ("ConvNeXtTiny", "convnext_tiny_stage_0_block_0_identity"),
    ],
)
def test_first_blocks_train_and_export(name, last_layer, tmp_path):
    full = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(64, 64, 3)
    )
    model = settled(keras.Model(full.input, full.get_layer(last_layer).output))
    assert train_and_export(model, tmp_path).int8_share >= 0.95
