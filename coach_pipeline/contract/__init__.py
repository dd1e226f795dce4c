"""What the host and the trainer share. It is copied into the image, so it stays small."""
