"""Runs exported models in ONNX Runtime."""
