"""The integer graph as a LiteRT (.tflite) file."""
