"""The integer graph as TensorFlow ops that run on oneDNN's int8 kernels."""
