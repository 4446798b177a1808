"""The integer graph as ONNX in QDQ form, for ONNX Runtime and OpenVINO."""
