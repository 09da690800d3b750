"""Initialisation: an energy's parameters before training, set from the data.

Every `Unary` and `Coupling` term is first matched to the moments of its blocks. Then one `Initializer` runs: the
energy's own `initialize` method if it has one, and otherwise those that its terms have registered with
`initializer_for`. So a term is initialised the same way in whatever energy it stands.
"""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh._compiling import quick_jit
from mvh._encoded import Data, Encoded, Marginals
from mvh.energies import terms
from mvh.energies.base import Energy, State
from mvh.energies.family_parameters import keep_fields_in_range, match_families
from mvh.energies.terms import term_calls
from mvh.families import Bernoulli
from mvh.families.base import Family, Natural
from mvh.inference.posterior import draws

Quality = Literal["random", "warm", "fitted"]
"""How near an initialiser comes to the trained model, which decides how the energy is trained.

"random" weights need full training. "warm" ones need small steps. "fitted" ones are an estimate in their own right,
from which no steps are taken unless the user asks for some or the initialiser has not seen all the rows.
"""

_SPARSE_BIAS = -2.0
_LEAST_SPARSE_UNITS = 16
_IMPUTATION_FOLDS = 4
_IMPUTATION_SWEEPS = 20


class Initializer:
    """Sets an energy's parameters from data. Subclass it and define `__call__`; this base class changes nothing."""

    quality: Quality = "random"
    takes_missing_values: bool = True
    """Whether it accepts NaN. If not, missing values are imputed for it."""
    includes_penalty: bool = False
    """Whether a "fitted" estimate already allows for the energy's `penalty`, so that this calls for no steps."""
    score: float | None = None
    """Its cross-validated score in the units of `Estimator.score`, if it has one."""
    block_scores: Mapping[str, float] = MappingProxyType({})
    """By how much some blocks each beat their marginal in cross-validation, as R squared or in nats."""

    def __call__(self, energy: Energy, data: Encoded) -> None:
        """Set the parameters in place.

        Args:
            energy: a fresh copy, whose `Unary` and `Coupling` terms have been matched to the data's moments.
            data: a sample of the training rows, block -> (rows, *shape), without those held out for early stopping.
        """

    def suffices(self, data: Encoded) -> bool:
        """Whether a "fitted" initialiser leaves gradient steps nothing to gain on these training rows."""
        return data.n_rows <= data.sample_size()

    def estimate(self, energy: Energy, data: Encoded) -> Data:
        """Set the final parameters in place, where no steps follow.

        Returns:
            Corrections to predicted variances, for any of the blocks, of shape (2, *shape): the first for a scattered
            missing value and the second for one in a block that is missing whole.
        """
        self(energy, data)
        return {}


class TermInitializer(Initializer):
    """The initialiser of one term of an energy.

    Args:
        energy: the energy as its constructor left it.
        term: a submodule of it.
        quality: that of the term's parameters. "fitted" becomes "warm" if the energy has other parameters to learn.
    """

    def __init__(self, energy: Energy, term: nnx.Module, quality: Quality = "random") -> None:
        self._path = next(path for path, node in nnx.iter_graph(energy) if node is term)
        self.quality = "warm" if quality == "fitted" and n_parameters(term) < n_parameters(energy) else quality

    def term_in(self, energy: Energy) -> Any:
        """The term's copy in a copy of the energy."""
        return next(node for path, node in nnx.iter_graph(energy) if path == self._path)


@functools.singledispatch
def initializer_for(term: nnx.Module, energy: Energy, data: Encoded, target: tuple[str, ...]) -> Initializer | None:
    """The initialiser of a term, or None. Give a term one with `@initializer_for.register`.

    It is used for a term that calls `announce` with the energy's own blocks, unchanged. It should be a
    `TermInitializer`, since it is called on copies of the energy.

    Args:
        term: a submodule of `energy`.
        energy: the energy as its constructor left it.
        data: all the training rows, with NaN for missing values. Blocks may be streams, so work on `data.sample()`.
        target: the blocks of the view that the user most wants predicted, if any.
    """
    return None


def has_own_method(energy: Energy) -> bool:
    """Whether the energy defines `initialize`, which then takes the place of its terms' initialisers."""
    return type(energy).initialize not in (Energy.initialize, initialize_terms)


def initializer_of(energy: Energy, data: Encoded, target: tuple[str, ...] = ()) -> Initializer:
    """The energy's own `initialize` method if it defines one, and otherwise the initialisers of its terms."""
    if has_own_method(energy):
        return OwnMethod()
    return _of_terms(energy, data, target)


def initialize_terms(energy: Energy, data: State) -> None:
    """Run the initialisers of the energy's terms on rows, block -> (rows, *shape). An `initialize` may call this."""
    rows = Encoded(data)
    _of_terms(energy, rows, ())(energy, rows)


def _of_terms(energy: Energy, data: Encoded, target: tuple[str, ...]) -> Initializer:
    on_blocks = {id(call.term): call.term for call in term_calls(energy) if None not in call.blocks}
    found = [initializer_for(term, energy, data, target) for term in on_blocks.values()]
    initializers = [initializer for initializer in found if initializer is not None]
    if len(initializers) > 1:
        return _InTurn(initializers)
    return initializers[0] if initializers else Initializer()


def n_parameters(module: nnx.Module) -> int:
    """The number of trainable values in a module."""
    return sum(x.size for x in jax.tree.leaves(nnx.state(module, nnx.Param)))


class OwnMethod(Initializer):
    """Calls the energy's `initialize` method, on complete rows."""

    takes_missing_values = False

    def __call__(self, energy: Energy, data: Encoded) -> None:
        energy.initialize(data)


class _InTurn(Initializer):
    """The initialisers of several terms, none of which knows of the others."""

    def __init__(self, parts: Sequence[Initializer]) -> None:
        self.parts = parts
        self.quality = "random" if all(part.quality == "random" for part in parts) else "warm"
        self.takes_missing_values = all(part.takes_missing_values for part in parts)

    def __call__(self, energy: Energy, data: Encoded) -> None:
        for part in self.parts:
            part(energy, data)


class Initialization:
    """Makes initialised copies of an energy, from all the training rows or from those that are not held out."""

    def __init__(self, blank: Energy, data: Encoded, initializer: Initializer, seed: int) -> None:
        self.blank = blank
        self.initializer = initializer
        self.marginals = data.marginals()
        self.n_rows = data.n_rows
        self.seed = seed
        self.sparse = False
        """Whether binary hidden units begin mostly off. See `make_sparse`."""
        reads_rows = type(initializer) is not Initializer
        self.positions = data.sample_positions(data.sample_size()) if reads_rows else np.zeros(0, int)
        self.sample = data.take(self.positions) if reads_rows else None
        if self.sample is not None and not initializer.takes_missing_values:
            self._impute(self.sample, seed)

    def energy(self, held_out: np.ndarray | None = None) -> Energy:
        """A copy that is ready for training, and whose initialiser has not seen the rows at these positions."""
        energy = self._matched()
        with jax.default_matmul_precision("highest"):  # An initialiser or a constraint may factorise.
            if self.sample is not None:
                seen = ~np.isin(self.positions, [] if held_out is None else held_out)
                self.initializer(energy, self.sample.take(seen))
            energy.constrain()
            keep_fields_in_range(energy)
        return energy

    def estimate(self) -> tuple[Energy, Data]:
        """A copy with the final parameters of a "fitted" initialiser, and its corrections to predicted variances."""
        assert self.sample is not None
        energy = self._matched()
        with jax.default_matmul_precision("highest"):
            corrections = self.initializer.estimate(energy, self.sample)
            energy.constrain()
            keep_fields_in_range(energy)
        return energy, corrections

    def _matched(self) -> Energy:
        energy = nnx.clone(self.blank)
        match_moments(energy, self.marginals, self.n_rows)
        if self.sparse:
            make_sparse(energy, self.seed)
        return energy

    def _impute(self, incomplete: Encoded, seed: int) -> None:
        """Fill missing values with their column's mean, then redraw each fold's from an energy of the other folds."""
        means = self.marginals.means
        filled = incomplete | {name: np.where(np.isnan(x), means[name], x) for name, x in incomplete.items()}
        self.sample = filled
        share = max(np.isnan(x).mean() for x in incomplete.values())
        if share < 0.02 or self.n_rows < 4 * _IMPUTATION_FOLDS:
            return
        has_missing = np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in incomplete.values()], axis=0)
        folds = incomplete.grouping.fold_numbers(_IMPUTATION_FOLDS)
        for turn in range(_IMPUTATION_FOLDS * (1 if share < 0.2 else 2)):
            fold = folds == turn % _IMPUTATION_FOLDS
            rows = fold & has_missing
            if not rows.any():
                continue
            key = jax.random.fold_in(jax.random.key(seed), turn)
            given = {name: x[rows] for name, x in incomplete.items()}
            _, drawn = draws(key, self.energy(self.positions[fold]), given, means, sweeps=_IMPUTATION_SWEEPS)
            for name, x in drawn.items():
                filled[name][rows] = np.where(np.isfinite(x), x, filled[name][rows])


def match_moments(energy: Energy, marginals: Marginals, n_rows: int) -> None:
    """Give each view's `Unary` the view's moments, and centre each `Coupling`. Other parameters are left alone."""
    offsets: dict[str, jax.Array] = {name: jnp.asarray(mean) for name, mean in marginals.means.items()}
    calls = term_calls(energy)
    coupled = {name for term, names in calls if isinstance(term, terms.Coupling) for name in names}
    offsets |= {name: _resting_mean(f) for name, f in energy.hidden.items() if f.n_values and name in coupled}
    matched = set()
    for term, names in calls:
        if isinstance(term, terms.Coupling):
            for offset, block in zip((term.first_offset, term.second_offset), names, strict=True):
                if block in offsets:
                    offset[...] = offsets[block]
        elif isinstance(term, terms.Unary) and names[0] in energy.visible and names[0] not in matched:
            block = str(names[0])
            family = energy.visible[block]
            mean = offsets[block]
            if family.discrete:  # A pseudo-count of half a row keeps a value that was never seen possible.
                mean = _with_pseudo_count(family, mean, float(n_rows))
            term._start(family.match(mean, jnp.asarray(marginals.variances[block])))
            matched.add(block)
    match_families(energy, marginals.means, marginals.variances)


@functools.partial(quick_jit, static_argnums=0)
def _resting_mean(family: Family) -> jax.Array:
    """The mean of discrete units under no field."""
    return family.mean(Natural(jnp.zeros(family.shape)))


@functools.partial(quick_jit, static_argnums=0)
def _with_pseudo_count(family: Family, mean: jax.Array, n_rows: float) -> jax.Array:
    return (n_rows * mean + 0.5 * _resting_mean(family)) / (n_rows + 0.5)


def make_sparse(energy: Energy, seed: int) -> None:
    """Give wide blocks of binary hidden units scattered negative biases, and centre their couplings there.

    Units that are all half on begin as copies of one linear feature. These begin to respond at different thresholds.
    A bias that the constructor has set is left alone.
    """
    rng = np.random.default_rng(seed)
    calls = term_calls(energy)
    means = {}
    for term, (block, *_) in (call for call in calls if isinstance(call.term, terms.Unary)):
        family = energy.hidden.get(block or "")
        if isinstance(family, Bernoulli) and family.size >= _LEAST_SPARSE_UNITS and not np.any(term.bias[...]):
            term.bias[...] = jnp.asarray(rng.normal(_SPARSE_BIAS, 1.0, family.shape), term.bias.dtype)
            means[block] = jax.nn.sigmoid(term.bias[...])
    for term, blocks in (call for call in calls if isinstance(call.term, terms.Coupling)):
        for offset, block in zip((term.first_offset, term.second_offset), blocks, strict=True):
            if block in means:
                offset[...] = means[block]
