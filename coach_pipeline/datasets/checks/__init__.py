"""Finds leaks and objects that are too small, and collects what is wrong."""
