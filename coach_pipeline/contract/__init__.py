"""The files and events that the host and the trainer exchange. It is copied into the image."""
