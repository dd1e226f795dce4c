"""The server on the production line: HTTP, a watched folder, the log and the page."""
