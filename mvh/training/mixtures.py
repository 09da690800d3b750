"""Mixture terms, which state their components, and the exact likelihood of a batch under one.

An energy that is a `Mixture` and nothing else is normalised, and its blocks are independent in each component. The
log-likelihood of a batch, with any missing values, is then one product of (rows, columns) by (columns, components).
The probability of each discrete unit given all the others takes one more.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, Energy, State
from mvh.energies.one_hot import is_one_class
from mvh.energies.sole_terms import sole_term
from mvh.energies.terms import Unary, _into_bounds, announce
from mvh.families.base import Family, Natural

_LEAST_LOG_PROBABILITY = -40.0
"""Keeps the reciprocal of a unit's probability finite."""
_MOST_TABULATED_VALUES = 64


class Components(NamedTuple):
    """How each component of a `Mixture` departs from the blocks' own terms."""

    logits: Array
    """The log weights, (components,). They needn't be normalised."""
    shifts: Mapping[str, Array]
    """Block -> (components, *shape). It is added to the field, or for Gaussian kinds to the mean, in deviations."""
    log_variances: Mapping[str, Array] = MappingProxyType({})
    """Block -> (components, *shape), added to the log variance of any of the views that learn one."""


class Mixture(nnx.Module):
    """A term in which one categorical unit picks a component, and all the other blocks are independent given that.

    Subclass it and define `components`. The term is the whole energy of its blocks, and is normalised whatever the
    parameters. An energy that returns it and nothing else is trained by matrix products over the components.

    Args:
        views: name -> family, for the visible blocks. Each gets a `Unary` term, from which the components depart.
        hidden: name -> family, for the indicator and for any Gaussian blocks. Those have variance 1 in each component.
        indicator: the name of the hidden block that is a single categorical unit.

    Examples:
        >>> import mvh
        >>> class Classes(Mixture):
        ...     def __init__(self, views, hidden, *, rngs):
        ...         super().__init__(views, hidden, "k")
        ...         self.shifts = nnx.Param(jax.random.normal(rngs.params(), (hidden["k"].size, 4)))
        ...     def components(self, key):
        ...         return jnp.zeros(len(self.shifts[...])), {"x": self.shifts[...]}
        >>> term = Classes({"x": mvh.Bernoulli(4)}, {"k": mvh.Categorical(1, classes=3)}, rngs=nnx.Rngs(0))
        >>> term({"x": jnp.ones(4), "k": jnp.array([[0.0, 1.0, 0.0]])}).shape
        ()
    """

    def __init__(self, views: Mapping[str, Family], hidden: Mapping[str, Family], indicator: str) -> None:
        if indicator not in hidden or not is_one_class(hidden[indicator]):
            raise ValueError(
                f"The indicator {indicator!r} must be one of the hidden blocks {list(hidden)}, and a"
                " mvh.Categorical(1, classes=n)."
            )
        for name, family in views.items():
            if family.is_piecewise_quadratic or not family.has_energy:
                raise ValueError(
                    f"A mixture's components can't have the {type(family).__name__} units of {name!r}. Give that view"
                    " another family, such as 'gaussian' or 'ordinal'."
                )
        for name, family in hidden.items():
            if name != indicator and not (family.quadratic and not family.is_piecewise_quadratic and family.has_energy):
                raise ValueError(f"The hidden block {name!r} of a mixture is {family!r}. Make it mvh.Gaussian(n).")
        self.views = Blocks(views)
        self.hidden = Blocks(hidden)
        self.indicator = indicator
        self.own = nnx.Dict({name: Unary(family) for name, family in views.items()})

    def components(self, key: Array | None) -> tuple:
        """The components' log weights, the shifts of each block, and optionally those of its log variances.

        Args:
            key: None for the model itself, which has a component for each class of the indicator. A training step
                passes a random key, and may be given fewer components that stand for them all.

        Returns:
            `(logits, shifts)` or `(logits, shifts, log_variances)`. The logits are (components,), and needn't be
            normalised. The others map blocks to (components, *shape). A shift is added to the block's field, or for
            a Gaussian kind to its mean, in standard deviations.
        """
        raise NotImplementedError(f"{type(self).__name__} must define components(self, key).")

    def __call__(self, s: State) -> Array:
        """Minus the log probability of one example, less the base measures, given all the term's blocks by name."""
        announce(self, *(s[name] for name in self.views | self.hidden))
        for name, own in self.own.items():
            announce(own, s[name])  # So that it is matched to the data, and lends its block any learned option.
        k = s[self.indicator].ravel()
        logits, emissions = self._emissions(None)
        total = jnp.zeros(())
        for name, (family, natural) in emissions.items():
            x = s[name].ravel()
            total -= (k @ _flat(natural.field)) @ x
            if natural.precision is not None:
                total += 0.5 * (k @ _flat(natural.precision)) @ x**2
            if not family.has_fixed_total:
                logits -= _flat(family.log_partition(natural)).sum(axis=1)
        return total - k @ logits

    def _emissions(self, key: Array | None) -> tuple[Array, dict[str, tuple[Family, Natural]]]:
        """The normalised log weights; and block -> its family, and its natural parameters (components, *shape)."""
        logits, shifts, log_variances = Components(*self.components(key))
        emissions = {}
        for name, family in (self.views | self.hidden).items():
            if name == self.indicator:
                continue
            wanted = (len(logits), *family.shape)
            if name not in shifts or jnp.shape(shifts[name]) != wanted:
                raise ValueError(f"{type(self).__name__}.components must give {name!r} shifts of shape {wanted}.")
            if name in self.views:
                own = self.own[name]
                emissions[name] = own._learned_family(), _shifted(own, shifts[name], log_variances.get(name, 0.0))
            else:
                emissions[name] = family, Natural(shifts[name], jnp.ones(wanted))
        return jax.nn.log_softmax(logits), emissions


def _shifted(own: Unary, shift: Array, log_variance: Array | float) -> Natural:
    """A view's natural parameters in each component. Those of a multinomial are log probabilities."""
    family = own.family
    if family._has_field_bounds:
        return Natural(_into_bounds(own.free_bias[...] + shift, *family.field_bounds))
    if family.has_fixed_total:
        return Natural(jax.nn.log_softmax(_flat(own.bias[...] + shift)).reshape(shift.shape))
    if not family.quadratic:
        return Natural(own.bias[...] + shift)
    if not hasattr(own, "log_variance"):
        return Natural(own.bias[...] + shift, jnp.ones(shift.shape))
    # The floor is a hundredth of the column's variance. Before the term has seen data, it is 0.
    floor = own.least_variance[...]
    mean = own.bias[...] + shift * jnp.where(floor > 0, 10 * jnp.sqrt(floor), 1)
    precision = jnp.ones(shift.shape) / (jnp.exp(own.log_variance[...] + log_variance) + floor)
    return Natural(mean * precision, precision)


def mixtures_in(energy: Energy) -> list[Mixture]:
    """The energy's mixture terms."""
    return [node for _, node in nnx.iter_graph(energy) if isinstance(node, Mixture)]


def sole_mixture(energy: Energy) -> Mixture | None:
    """The energy's mixture term, if the energy traces to the same program and so neither scales it nor adds to it."""
    return sole_term(energy, Mixture)


class MixtureLikelihood:
    """The probability of some rows under a mixture term. Make and use it inside one `jit`.

    Args:
        term: the mixture.
        values: view -> (rows, *shape). Missing values may hold anything.
        gaps: view -> (rows, *unit_shape), true where missing. Complete views may be left out.
        key: as for `Mixture.components`.
    """

    def __init__(self, term: Mixture, values: State, gaps: State, key: Array | None = None) -> None:
        self.values: State = {}
        self.observed: State = {}
        with jax.default_matmul_precision("highest"):
            log_weights, self.emissions = term._emissions(key)
            statistics, coefficients = [], []
            self.log_base = jnp.zeros(())
            self.log_joint = log_weights
            """The log probability of each row together with each component, less `log_base`: (rows, components)."""
            for name in term.views:
                family, natural = self.emissions[name]
                observed = ~gaps[name] if name in gaps else jnp.ones((len(values[name]), *family.unit_shape), bool)
                x = jnp.where(family.per_element(observed), values[name], 0)
                self.values[name], self.observed[name] = x, observed
                statistics.append(x)
                coefficients.append(natural.field)
                if natural.precision is not None:
                    statistics.append(-0.5 * x**2)
                    coefficients.append(natural.precision)
                if family.has_fixed_total:  # The observed counts are a multinomial of their own.
                    mass = _flat(observed).astype(x.dtype) @ jnp.exp(_flat(natural.field)).T
                    self.log_joint -= _flat(x).sum(axis=1, keepdims=True) * jnp.log(jnp.maximum(mass, 1e-30))
                elif name in gaps:
                    statistics.append(-observed.astype(x.dtype))
                    coefficients.append(family.log_partition(natural))
                else:
                    self.log_joint -= _flat(family.log_partition(natural)).sum(axis=1)
                self.log_base += _flat(jnp.where(observed | family.has_fixed_total, family.log_base(x), 0)).sum(axis=1)
            self.log_joint += jnp.hstack(list(map(_flat, statistics))) @ jnp.hstack(list(map(_flat, coefficients))).T
        self.log_evidence = jax.nn.logsumexp(self.log_joint, axis=1)

    def log_likelihood(self) -> Array:
        """The log probability of each row's observed entries, (rows,)."""
        return self.log_evidence + self.log_base

    def log_conditionals(self, name: str) -> Array:
        """The sum over a view's observed units of the log probability of each given the rest of its row, (rows,).

        It follows from `1 / p(x_j | rest) = sum_k p(k | x) / p(x_j | k)`. The view must not have a fixed total.
        """
        family, natural = self.emissions[name]
        x, observed = self.values[name], self.observed[name]
        log_posterior = self.log_joint - self.log_evidence[:, None]
        if family.shape != family.unit_shape:
            table = jax.nn.log_softmax(natural.field)
        elif (family.n_values or math.inf) <= _MOST_TABULATED_VALUES:
            support = family.values()
            table = jax.vmap(lambda value: family.log_prob(natural, jnp.full(family.shape, value)), out_axes=-1)(
                support
            )
            x = (x[..., None] == support) & observed[..., None]
        else:
            x = jnp.where(observed, x, family.mean(natural)[0])  # Any value in the support has a finite gradient.
            by_component = family.log_prob(natural, x[:, None]).reshape(*log_posterior.shape, -1)
            log_reciprocals = jax.nn.logsumexp(log_posterior[..., None] - by_component, axis=1)
            return -jnp.where(_flat(observed), log_reciprocals, 0).sum(axis=1)
        reciprocals = jnp.exp(-jnp.maximum(_flat(table), _LEAST_LOG_PROBABILITY))
        return -jnp.sum(
            _flat(x) * jnp.log(jnp.matmul(jnp.exp(log_posterior), reciprocals, precision="highest")), axis=1
        )


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1)
