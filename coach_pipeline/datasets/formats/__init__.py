"""One reader for each format. Each turns a Tree into Parts, and never opens an image."""
