"""The names of the files in a run folder, by the stage that writes them."""

JOB = "job.json"
DATASET = "dataset.json"
EVENTS = "events.jsonl"
CONTROL = "control.jsonl"
INITIAL_WEIGHTS = "initial.pt"
CHECKPOINT = "checkpoint.pt"
PREVIOUS_CHECKPOINT = "checkpoint.previous.pt"
WEIGHTS = "model.pt"
SAFETENSORS = "model.safetensors"
CURVES = "curves.svg"
TRAINING = "training.json"

EXPORT_JOB = "export.json"
ONNX = "model.onnx"
ONNX_DATA = "model.onnx_data"
GRAPHS = {"fp32": ONNX, "int8": "model.int8.onnx", "fp16": "model.fp16.onnx"}
TOKENIZER = "tokenizer.json"
BASE_LICENCE = "BASE_MODEL_LICENSE"
REFERENCE = "reference.json"
PROFILE = "profile.npz"
MANIFEST = "model.json"

PREDICTIONS = "predictions.json"
PREVIEWS = "previews"
SPEED = "speed.json"

METRICS = "metrics.json"
TEST_PREDICTIONS = "test_predictions.json"
UNRELATED = "unrelated.json"
SUSPECTS = "suspects.csv"
THRESHOLD_CURVES = "thresholds.svg"
EVALUATION = "evaluation.json"
EVALUATION_PAGE = "evaluation.html"

GATE = "gate.json"
REPORT = "report.html"
VERSION = "version.json"  # Only in the registry's copy.
