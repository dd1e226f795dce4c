"""Finds duplicates, and collects what is wrong."""
