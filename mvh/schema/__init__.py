"""What a model remembers of its input: the kinds of column, their encoding and decoding, and the order of rows."""
