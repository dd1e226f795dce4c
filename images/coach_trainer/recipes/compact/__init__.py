"""The trainer half of `compact`: a small convolutional detector and segmenter."""
