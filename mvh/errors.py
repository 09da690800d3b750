"""The library's own exception and warning."""


class DivergenceError(RuntimeError):
    """Training or inference left the range in which the model is a distribution."""


class FitWarning(UserWarning):
    """A result came back, but there is a reason to distrust it. The message gives a remedy."""
