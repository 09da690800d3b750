"""Between pixels that are standardised one by one, and filters that are the same everywhere."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.utils import Tags

from mvh.energies.base import Energy
from mvh.energies.conditionals import conditional
from mvh.estimators.base import Data
from mvh.estimators.predictive_model import PredictiveModel
from mvh.estimators.recipes import Recipe


class ImageModel(PredictiveModel):
    """A model whose energy multiplies each image by `gain[name]`, and couples nothing to a pixel whose gain is 0."""

    def _set_gains(self, energy: Any, _data: Data) -> None:
        """Give each channel's pixels a common unit again. A constant or empty pixel is always a gap, and gets 0."""
        for view in self.schema_.views.values():
            for name in view.blocks.keys() & set(energy.gain):
                family = view.blocks[name]
                spread = (view.scale * view.modelled)[view.positions[name]].reshape(family.unit_shape)
                usual = np.sqrt(np.sum(spread**2, axis=(0, 1)) / np.maximum(np.count_nonzero(spread, axis=(0, 1)), 1))
                energy.gain[name][...] = family.per_element(jnp.asarray(spread / np.where(usual > 0, usual, 1), float))

    def _recipe(self, energy: Energy, data: Data) -> Recipe:
        recipe = super()._recipe(energy, data)
        return dataclasses.replace(recipe, rate=recipe.rate / 3)  # A step in a filter acts at every position at once.

    def _log_likelihood(self, data: Data) -> np.ndarray:
        """Constant borders are filled, and their density taken off. As gaps they would send every row to annealing."""
        energy: Any = self.energy_
        filled, extra = dict(data), 0.0
        for name, gain in energy.gain.items():
            blank = np.asarray(gain[...]) == 0
            if blank.any() and energy.visible[name].quadratic:
                origin = {block: np.zeros((1, *family.shape)) for block, family in energy.blocks.items()}
                extra += np.asarray(conditional(energy, name, origin).log_prob(jnp.asarray(origin[name])))[0][
                    blank
                ].sum()
                filled[name] = np.where(blank, np.float32(0), data[name])
        return super()._log_likelihood(filled) - extra

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
