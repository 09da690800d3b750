"""The conformance checks that the zoo passes, to run on your own energies, families and estimators."""

from mvh._lazy import lazy_getattr

_HOMES = {
    "check_energy": "energy",
    "check_family": "family",
    "check_estimator": "estimator",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
