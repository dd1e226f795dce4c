"""The look that the pages and the printable reports share."""
