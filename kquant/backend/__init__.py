"""What kquant needs of Keras and TensorFlow: float ops, calls into user layers, and data."""
