"""Object detection: boxes, and masks where the model has them."""
