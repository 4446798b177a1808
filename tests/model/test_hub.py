"""keras-hub models convert as loaded. These download their weights."""

import numpy as np
import pytest
from keras import layers
from support import assert_right_everywhere, model_of, quantized

import kquant

pytestmark = pytest.mark.sweep


@pytest.fixture
def hub():
    import hub

    return hub


@pytest.mark.parametrize("name", ["timm/resnet50.a1_in1k", "timm/efficientnet_b0.ra_in1k"])
def test_cnn(hub, name, tmp_path):
    x = np.random.default_rng(0).standard_normal((4, 224, 224, 3))
    # Noise is unlike any image, so calibration might otherwise mend what it does to the model.
    assert quantized(hub.classifier(name), x, force_int8=True).export(tmp_path).int8_share > 0.95


def test_vit(hub, tmp_path):
    report = quantized(hub.vit(), np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3))).export(
        tmp_path
    )
    assert report.fusions == {"MatMul": 73}


def test_minilm_embeddings(hub, tmp_path):
    model, sentences = hub.minilm(), hub.sentences(192)
    calibration, held_out = (
        {k: v[part] for k, v in sentences.items()} for part in (slice(128), slice(128, None))
    )
    assert kquant.quantize_model(model, calibration).export(tmp_path).int8_share > 0.9
    exact, int8 = (
        hub.embeddings(run(held_out), held_out) for run in (model, kquant.load(tmp_path))
    )
    cosine = np.sum(exact * int8, 1).mean()
    print(f"Mean cosine: {cosine:.4f}")
    assert cosine >= 0.99


def test_a_masked_text_classifier_is_int8_and_keeps_its_mask(tmp_path):
    from keras_hub.layers import TokenAndPositionEmbedding, TransformerEncoder

    def body(tokens):
        x = TransformerEncoder(64, 2)(
            TokenAndPositionEmbedding(100, 10, 32, mask_zero=True)(tokens)
        )
        return layers.Dense(3)(layers.GlobalAveragePooling1D()(x))

    tokens = np.random.default_rng(0).integers(1, 100, (64, 10))
    tokens *= np.arange(10) <= np.arange(64)[:, None] % 10
    qmodel = assert_right_everywhere(model_of((10,), body, dtype="int32"), tokens, tmp_path, 25)
    assert kquant.summary(qmodel).int8_share > 0.9
