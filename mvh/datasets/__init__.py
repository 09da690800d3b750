"""Example data sets, public ones to download, and features of photos and tags."""

from mvh._lazy import lazy_getattr

_HOMES = {
    "fetch": "download",
    "make_synthetic": "synthetic",
    "load_digit_halves": "digits",
    "load_smallnorb": "smallnorb",
    "load_tagged_photos": "photos",
    "autocorrelogram": "correlogram",
    "tfidf": "tags",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
