"""The trainer halves of the built-in recipes."""
