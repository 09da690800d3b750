"""What a fitted stack answers: posterior moments, features and draws."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from mvh.data.containers import Name
from mvh.estimators import diagnostics, input_views
from mvh.estimators.base import Data, Estimator
from mvh.estimators.energy_model import SWEEPS, EnergyModel
from mvh.estimators.energy_queries import SAMPLING_FACTOR
from mvh.estimators.stack_levels import Level
from mvh.families import Bernoulli, Categorical
from mvh.families.base import positive_integer
from mvh.inference import tower_rows
from mvh.inference.posterior import Rows
from mvh.inference.tower import Tower

GIBBS_SWEEPS, TUNED_SWEEPS = 10, 3


class StackQueries(Estimator):
    """The hooks of an estimator that has levels of models, and the tower of their energies."""

    inference: str | None
    sweeps: int | None
    _levels: list[Level]
    _tower: Tower
    _tuned: bool
    _quiet = False
    """Set on a throwaway copy, to give no warnings."""

    def _check_inference(self) -> None:
        if self.inference not in (None, "mean_field", "gibbs"):
            raise ValueError(f"inference must be 'mean_field', 'gibbs' or None; got {self.inference!r}.")
        if self.sweeps is not None:
            positive_integer(self.sweeps, "sweeps")

    def _method(self) -> tuple[bool, int]:
        """Whether inference is by Gibbs sampling, and its sweeps."""
        self._check_inference()
        obstacle = self.inference != "gibbs" and self._tower.obstacle()
        if obstacle and self.inference:
            raise ValueError(f"Mean field through a stack needs a closed form. {obstacle}. Use inference='gibbs'.")
        if obstacle or self.inference == "gibbs":
            return True, int(self.sweeps or GIBBS_SWEEPS)
        return False, int(self.sweeps or (TUNED_SWEEPS if self._tuned else SWEEPS))

    def _means(self, data: Data) -> list[Rows]:
        gibbs, sweeps = self._method()
        self._note_input_gaps(data)
        means, change = tower_rows.means(self._tower, data, sweeps, gibbs=gibbs)
        if not (self._tuned or self._quiet):  # A fine-tuned stack has learned to answer in its number of sweeps.
            diagnostics.check_convergence(change, sweeps)
        return means

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        pairs, modelled = zip(self._tower.parts, self._means(data), strict=True), self._tower.visible.keys() & blocks
        means = {name: found[name] for part, found in pairs if not part.level for name in found if name in modelled}
        binary = [name for name in means if isinstance(self.schema_.blocks[name], Bernoulli | Categorical)]
        variances = {name: means[name] * (1 - means[name]) for name in binary}
        if variance and (centres := {name: x for name, x in means.items() if name not in binary}):
            gibbs, sweeps = self._method()
            variances |= tower_rows.spreads(self._tower, data, centres, max(sweeps, GIBBS_SWEEPS), trusting=gibbs)
        # Gaps in inputs have the training moments.
        means |= {name: np.broadcast_to(self.schema_.means[name], data[name].shape) for name in self._tower.inputs}
        for name in self._tower.inputs.keys() & blocks if variance else ():
            variances[name] = np.broadcast_to(self._levels[0][0]._input_variances[name], data[name].shape)
        return {name: (means[name], variances.get(name)) for name in blocks}

    def _features_by_part(self) -> list[tuple[EnergyModel, int, dict[str, int]]]:
        """Each model, its level, and the sizes of those of its hidden blocks that don't feed another layer."""
        models = (model for level in self._levels for model in level)
        return [
            (
                model,
                part.level,
                {n: k for n, k in model._feature_sizes().items() if all(n not in x.private for x in part.links)},
            )
            for model, part in zip(models, self._tower.parts, strict=True)
        ]

    def _feature_names(self) -> list[str]:
        return [
            f"_layer{level + 1}_".join(name.rsplit("_", 1))
            for model, level, sizes in self._features_by_part()
            for name in model.schema_.feature_names(sizes)
        ]

    def _transform(self, data: Data) -> np.ndarray:
        if not self._feature_names():
            self._unsupported("give latent features without hidden units")
        pairs = zip(self._features_by_part(), self._means(data), strict=True)
        return np.hstack(
            [means[name].reshape(-1, size) for (*_, sizes), means in pairs for name, size in sizes.items()]
        )

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        blocks, (gibbs, sweeps) = self.schema_.blocks, self._method()
        given = (
            {name: np.full((1, *f.shape), np.nan, np.float32) for name, f in blocks.items()} if data is None else data
        )
        self._note_input_gaps(given)
        rows = {name: np.concatenate([x] * n) for name, x in given.items()}
        sweeps = SAMPLING_FACTOR * max(sweeps, GIBBS_SWEEPS)
        found = tower_rows.draws(jax.random.key(seed), self._tower, rows, sweeps, trusting=gibbs)
        found |= {n: np.where(np.isnan(rows[n]), self.schema_.means[n], rows[n]) for n in self._tower.inputs}
        return found if data is None else {name: x.reshape(n, *data[name].shape) for name, x in found.items()}

    def _input_views(self) -> tuple[Name, ...]:
        return input_views.named(self.schema_, self._tower.inputs)

    def _check_inputs(self, given: Collection[Name]) -> None:
        input_views.require(type(self).__name__, self._input_views(), given)

    def _note_input_gaps(self, data: Data) -> None:
        if not self._quiet:
            input_views.check_gaps(self.schema_, self._input_views(), data)
