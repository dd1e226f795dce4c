"""What the host and the trainer both know of SAM 2's two graphs."""

HUB_ID = "facebook/sam2.1-hiera-tiny"
DECODER = "decoder.onnx"  # The encoder is model.onnx.
SIDE = 512  # Half of what it was trained on. It sees a window of a photo, and is four times faster.
FEATURES = ("fine", "middle", "coarse")  # The encoder's outputs.
