"""The trainer's two links to its host: events on stdout, and the lifeline on stdin."""
