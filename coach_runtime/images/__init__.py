"""Decoding, bit depth, tiles, boxes, masks and drawing."""
