"""The int8 engine for any CPU: XLA's own integer matmuls and convs."""
