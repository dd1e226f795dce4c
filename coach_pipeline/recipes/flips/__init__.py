"""Chooses from the training images whether a detector may learn from flipped ones."""
