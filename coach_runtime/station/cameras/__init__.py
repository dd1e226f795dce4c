"""Cameras, each of which gives a frame that was taken after the trigger."""
