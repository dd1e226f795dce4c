"""Where files are kept, the locks on them, and who changed them."""
