"""Traces models as ONNX graphs, and rewrites those in other precisions."""
