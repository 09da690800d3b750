import numpy as np

from mvh.data.messages import count, listing, suggest


def test_suggest():
    assert suggest("drug", ["rna", "Drugs", 3]) == " Did you mean 'Drugs'?"
    assert suggest("3", np.arange(5)) == " Did you mean 3?"
    assert suggest("protein", ["rna"]) == ""


def test_listing_and_count():
    assert listing(np.array(["a", "b"])) == "'a', 'b'"
    assert listing(range(1005), 2) == "0, 1 and 1,003 more"
    assert (count(1, "row"), count(2000, "row")) == ("1 row", "2,000 rows")
