"""From what a model saw to its verdict, and what a usable frame looks like."""
