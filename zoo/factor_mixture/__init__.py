"""The default harmonium: a mixture of factor analysers as an energy term, and its initialiser."""
