"""From a quantize-aware model to a file: freeze, passes, and one emitter for each format."""
