"""The built-in recipes' parameters and data, as both halves know them."""
