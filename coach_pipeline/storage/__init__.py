"""Where files are kept, and the locks on them."""
