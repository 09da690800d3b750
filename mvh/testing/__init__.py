"""The conformance checks that the zoo passes, for your own energies, families and estimators."""

from mvh._lazy import lazy_getattr

_HOMES = {
    "check_energy": "energies",
    "check_family": "families",
    "check_estimator": "estimators",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
