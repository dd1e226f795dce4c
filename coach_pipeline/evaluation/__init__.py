"""Scores predictions and shows them."""
