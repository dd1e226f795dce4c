"""A model's folder and manifest, the ONNX backend, and a predictor for each kind of graph."""
