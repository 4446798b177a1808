"""The quantize-aware Keras model: how it is made, trained and stored."""
