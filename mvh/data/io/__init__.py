"""Readers and writers of files. The entry points are `files.read_views` and `writers.write_table`.

A text file or a worksheet is read in four stages:

- `text` or `workbooks` splits it into a `Grid` of text cells.
- `layout` finds the header and the data rows in the grid, and returns a `RawTable`.
- `ids` decides which column identifies the samples, and `cells` parses the others as numbers or categories.
- `tables` assembles these into a DataFrame.

`parquet` starts from a `RawTable`. `matrices` and `single_cell` build their frames directly, and keep sparse matrices
sparse. Where a file could mean two things, a reader raises an error that names the option that settles it.
"""
