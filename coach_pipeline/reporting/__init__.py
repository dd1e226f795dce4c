"""Summaries, plots, CSV and the HTML report."""
