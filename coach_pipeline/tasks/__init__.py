"""The kinds of problem: their datasets, predictions, metrics and report sections."""
