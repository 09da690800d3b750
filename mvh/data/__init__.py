"""Views, their alignment, and files."""
