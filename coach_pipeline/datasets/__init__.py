"""Reads and checks datasets. Nothing here writes to a user's folder."""
