"""The interface that every model shares."""
