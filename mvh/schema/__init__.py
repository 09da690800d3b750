"""The translation between the caller's views and a model's blocks.

In training, `survey` gathers statistics of each column, and `detection` chooses families and scaling from them. The
result is an `Encoding` for each view, and these make up the `Schema` that a fitted model keeps. `results` puts a
model's answers back into the caller's containers. `row_order` and `sequences` order the rows, and `limits` and
`outliers` check the data. `requests` reads the `families` argument, and `named_columns` finds columns by name and
splits them off as views. `levels` describes ordinal columns, and `floors` keeps skewed ones non-negative.
"""
