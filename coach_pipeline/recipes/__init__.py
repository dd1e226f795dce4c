"""The recipes' host halves."""
