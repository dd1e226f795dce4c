"""Token sequences in, token sequences out."""
