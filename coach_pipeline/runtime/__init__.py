"""Loads a model folder and runs it, with only numpy, Pillow, ONNX Runtime and tokenizers."""
