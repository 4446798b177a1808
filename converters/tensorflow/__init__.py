"""The integer graph as TensorFlow ops, in a SavedModel or a GraphDef."""
