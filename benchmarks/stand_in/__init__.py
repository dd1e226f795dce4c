"""A recipe whose trainer only emits events, so that a benchmark measures all but training."""
