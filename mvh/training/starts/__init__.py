"""Starting parameters worked out from the data. These run once, in NumPy and double precision."""
