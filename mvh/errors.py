"""The library's own exception and warning."""


class DivergenceError(RuntimeError):
    """Training or inference reached parameters or states at which the model is no longer a proper distribution."""


class FitWarning(UserWarning):
    """A result was returned, but it may be unreliable. The message gives the reason and a remedy."""
