"""Linear factors with a switch between each factor and each view, and sparse loadings; and their initialiser."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh import Energy, Family
from mvh.extend import (
    Encoded,
    LinearFactors,
    LinearParameters,
    TermInitializer,
    VariationalEM,
    has_size,
    initializer_for,
    is_whole_energy,
    is_whole_penalty,
    summary,
)
from mvh.zoo._linalg import fill, padded
from mvh.zoo.structure_adapting_harmonium.estimate import Table, correlations, estimate

MIN_SHARE = 0.03
_STEPS_BEFORE = 12
"""Counts get this many steps of dense EM before their loadings are selected."""
_STEPS_AFTER = 12
"""Unless all views are Gaussian, the loadings that are selected get this many more."""


class SwitchedFactors(LinearFactors):
    """`LinearFactors` in which each factor touches only some views, and only some of their columns.

    Its initialiser chooses the factors, up to the size of the block, and leaves any other units without loadings. It
    also sets the switches, which gradient steps then leave alone. Return `penalty()` from the energy's own `penalty`,
    so that such steps keep the prior on the loadings.

    Args:
        views: name -> family, for the visible blocks that it models.
        hidden: name -> family, for the energy's hidden blocks.
        shared: the vector of Gaussian units that are the factors.
        size: a block of one Gaussian unit for each view of counts, for the rows' size factors.
        covariates: name -> family, for inputs of the energy that have a linear effect on every predictor.
        min_share: a factor is kept if its shares of the views' variances add up to this.
        rngs: the source of the small random initial loadings.
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        hidden: Mapping[str, Family],
        *,
        shared: str,
        size: str | None = None,
        covariates: Mapping[str, Family] | None = None,
        min_share: float = MIN_SHARE,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(min_share, bool) or not isinstance(min_share, int | float) or not 0 <= min_share < 1:
            raise ValueError(f"min_share must be a number from 0 up to 1, such as 0.03; got {min_share!r}.")
        super().__init__(views, hidden, shared=shared, size=size, covariates=covariates, rngs=rngs)
        self.min_share = min_share

        def filled(value: float) -> nnx.Dict:
            shapes = {name: (family.size, hidden[shared].size) for name, family in views.items()}
            return nnx.Dict({n: nnx.Variable(jnp.asarray(np.full(shape, value), float)) for n, shape in shapes.items()})

        self.switches = filled(1.0)
        """View -> (columns, factors): 1 where a loading may be non-zero, and 0 elsewhere."""
        self.precisions = filled(0.0)
        """View -> (columns, factors): each loading's prior precision, divided by the number of training rows."""
        self.noise = nnx.Dict({n: nnx.Variable(jnp.asarray(np.ones(f.size), float)) for n, f in views.items()})
        """View -> (columns,): each column's noise variance on the scale of its predictor, as it was estimated."""

    def shared_loadings(self, name: str) -> Array:
        return self.to_shared[name][...] * self.switches[name][...]

    def penalty(self) -> Array:
        """Minus the log prior of the loadings, for each training row."""
        terms = (jnp.sum(self.precisions[name][...] * self.shared_loadings(name) ** 2) for name in self.views)
        return 0.5 * sum(terms, jnp.zeros(()))

    def correlations(self, name: str) -> np.ndarray:
        """The model's correlation of each column of a view with each factor, on the scale of the predictors."""
        loadings = np.asarray(self.to_shared[name][...]) * np.asarray(self.switches[name][...])
        own: Any = self.own[name]
        if hasattr(own, "log_variance"):  # Gradient steps may have changed it.
            return correlations(loadings, np.ravel(np.exp(own.log_variance.get_value()) + own.least_variance[...]))
        return correlations(loadings, np.asarray(self.noise[name][...]))


class Selected(NamedTuple):
    """The factors that the data support, strongest first."""

    parameters: LinearParameters
    """Their loadings have a column for each of these factors, and their sizes one for each view that has a size."""
    precisions: np.ndarray
    """(columns, factors), as in `SwitchedFactors.precisions`."""
    noise: np.ndarray
    """(columns,), as in `SwitchedFactors.noise`."""

    @property
    def n_factors(self) -> int:
        """How many factors there are."""
        return self.precisions.shape[1]


def select(term: SwitchedFactors, data: Encoded) -> Selected:
    """Estimate a term's factors from some rows, without changing it."""
    layout, n, most = term.layout, data.n_rows, term.hidden[term.shared].size
    values = np.hstack([data[name].reshape(n, -1) for name in term.views]).astype(float)
    inputs = [data[name].reshape(n, -1) for name in term.covariates]
    covariates = np.hstack([np.zeros((n, 0)), *(fill(x, summary(x).mean) for x in inputs)])
    widths = [family.size for family in term.views.values()]
    is_gaussian = np.repeat([family.quadratic for family in term.views.values()], widths)
    stats = summary(values)
    offset, scale = np.where(is_gaussian, stats.mean, 0), np.where(is_gaussian & (stats.std > 0), stats.std, 1)

    dense = None if is_gaussian.all() else VariationalEM(term, data)
    tables = {name: Table((values[:, part] - offset[part]) / scale[part]) for name, part in layout.columns.items()}
    if dense:
        tables |= _gaussian_stand_ins(term, dense, values)
    row_weight = 1.0 if data.grouping.labels is None else data.grouping.n_units / n
    found = estimate(list(tables.values()), covariates, most, term.min_share, row_weight)

    k = found.loadings.shape[1]
    effects = found.effects * scale[:, None]
    effects[:, 0] += offset
    noise = found.noise * scale**2
    spreads = np.where(is_gaussian, noise, dense.parameters.spreads if dense else 1)
    root = np.linalg.cholesky(found.size_covariance)
    parameters: Any = LinearParameters._make([found.loadings * scale[:, None], root, effects, spreads])
    if dense:  # The Gaussian observations were only stand-ins, so the loadings that were kept are estimated again.
        factors = np.hstack([padded(found.factors, most), np.linalg.solve(root, found.sizes.T).T])
        refit = VariationalEM(term, data, (_padded(parameters, most), factors)).iterate(_STEPS_AFTER)
        new, noise = refit.parameters, refit.working_noise()
        parameters = new._replace(loadings=new.loadings[:, :k], sizes=new.sizes[:, most:])
    priors = np.repeat(found.slabs, widths, axis=0) * scale[:, None] ** 2
    return Selected(parameters, 1 / (row_weight * n * priors), noise)


def _gaussian_stand_ins(term: SwitchedFactors, dense: VariationalEM, values: np.ndarray) -> dict[str, Table]:
    """Gaussian observations of the predictors, for the views that are not Gaussian. `dense` may take steps.

    Bounded units are expanded about their means, as in a score test: about a fit that separates their classes they
    would seem to hold no evidence. Counts vary too much for that, and are expanded about a fit with dense loadings.
    """
    layout, stats = term.layout, summary(values)
    variances = np.where(stats.std > 0, stats.std**2, 1e-6)
    sites = dense.parameters.effects[:, 0] + (values - stats.mean) / variances
    precisions = np.tile(variances, (len(values), 1))
    is_count = np.repeat([has_size(f) for f in term.views.values()], [f.size for f in term.views.values()])
    if is_count.any():
        fitted_sites, fitted_precisions = dense.iterate(_STEPS_BEFORE).gaussian_sites()
        sites = np.where(is_count & ~np.isnan(values), fitted_sites, sites)
        precisions = np.where(is_count, fitted_precisions, precisions)
    parts = {name: part for name, part in layout.columns.items() if not term.views[name].quadratic}
    return {name: Table(sites[:, part], precisions[:, part], name in layout.sized) for name, part in parts.items()}


def _padded(parameters: Any, n_factors: int) -> Any:
    """The parameters of a `Selected`, in the layout of a term with this many factors."""
    n_sizes = len(parameters.sizes)
    loadings = padded(parameters.loadings, n_factors + n_sizes)
    return parameters._replace(loadings=loadings, sizes=np.hstack([np.zeros((n_sizes, n_factors)), parameters.sizes]))


class SwitchInitializer(TermInitializer):
    """Sets a `SwitchedFactors` term to the factors that were selected from the training rows."""

    def __init__(self, energy: Energy, term: SwitchedFactors, selected: Selected) -> None:
        super().__init__(energy, term, "fitted" if is_whole_energy(term, energy) else "warm")
        self.selected = selected
        self.includes_penalty = is_whole_penalty(term, energy)

    def __call__(self, energy: Energy, data: Encoded) -> None:
        term = self.term_in(energy)
        n_factors = term.hidden[term.shared].size
        parameters = _padded(self.selected.parameters, n_factors)
        term.assign(parameters)
        for name, part in term.layout.columns.items():
            term.switches[name][...] = jnp.asarray((parameters.loadings[part, :n_factors] != 0).astype(float), float)
            term.precisions[name][...] = jnp.asarray(padded(self.selected.precisions[part], n_factors), float)
            term.noise[name][...] = jnp.asarray(self.selected.noise[part], float)

    def suffices(self, data: Encoded) -> bool:
        """A few factors gain little from more rows than the estimate reads."""
        return True


@initializer_for.register
def _(term: SwitchedFactors, energy: Energy, data: Encoded, target: tuple[str, ...]) -> SwitchInitializer | None:
    if not data.keys() >= {*term.views, *term.covariates}:
        return None
    return SwitchInitializer(energy, term, select(term, data.sample()))
