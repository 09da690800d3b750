"""The deep multi-wing harmonium, which Kang and Choi (2011) use as their control."""

import functools
from collections.abc import Sequence
from typing import Any

from mvh import Stack
from mvh.extend import Encoded, Schema
from mvh.zoo._defaults import harmonium_layers
from mvh.zoo.harmonium import Harmonium
from mvh.zoo.multi_wing_harmonium import MultiWingEnergy, MultiWingHarmonium

_MOST_FACTORS = 64


class DeepMultiWingHarmonium(Stack):
    """Each view has its own stack of plain harmoniums, and one multi-wing harmonium joins their tops.

    A view is inferred by going up the observed stacks, across the top, and down its own. `n_hidden` has an entry for
    each hidden layer: the width of every view's harmonium, and last that of the top. The other arguments are `RDBN`'s.
    """

    Energy = MultiWingEnergy

    def __init__(
        self,
        n_hidden: int | Sequence[int | None] | None = None,
        *,
        hidden_family: str | Sequence[str | None] | None = None,
        trainer: Any = None,
        epochs: float | Sequence[float | None] | None = None,
        batch_size: int | Sequence[int | None] | None = None,
        learning_rate: float | Sequence[float | None] | None = None,
        optimizer: Any = None,
        inference: str | None = None,
        sweeps: int | None = None,
        fine_tune: bool | float = True,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _layer_templates(self, data: Encoded) -> list[Any]:
        *lower, top = harmonium_layers(self, data.n_rows, "n_hidden")
        return [*(functools.partial(_wing, layer, data.n_rows) for layer in lower), MultiWingHarmonium(**top)]


def _wing(settings: dict[str, Any], rows: int, view: Schema) -> Harmonium:
    """All that the top learns of a view passes through this layer, so it is kept wide, and has no mixture."""
    if settings["hidden_family"] in (None, "gaussian") and settings["n_hidden"] is None:
        settings = settings | {"n_hidden": max(min(_MOST_FACTORS, view.size, rows // 4), 1)}
    return Harmonium(**settings).set_params(hidden_family=settings["hidden_family"] or "gaussian")
