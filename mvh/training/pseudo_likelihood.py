"""Pseudo-likelihood: the probability of each visible unit given all the others, in which Z cancels."""

import math
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.families.base import Natural, positive_integer
from mvh.training.batches import Batch
from mvh.training.exact_sums import ADVICE, Evidence, evidence_obstacle, map_rows, refuse
from mvh.training.trainer import Carry, Trainer

_PROPOSALS = 8
"""How many other values a unit is compared with, if it has infinitely many."""


class PseudoLikelihood(Trainer):
    """Maximise the probability of each visible unit given the other observed ones (Besag 1975).

    The hidden units and the missing values are summed out exactly, and no log Z is needed. A unit with finitely many
    values is compared with them all. Any other unit that has no closed-form conditional is compared with a few draws
    from its column's distribution, which has the same optimum (ranking noise-contrastive estimation; Ma and Collins
    2018).

    Args:
        units: How many units of each view are scored in each row, at random. A step's time is proportional to it.

    Examples:
        >>> import mvh
        >>> model = mvh.zoo.RBM(100, trainer=mvh.PseudoLikelihood(units=16))
    """

    def __init__(self, *, units: int = 8) -> None:
        self.units = units

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        positive_integer(self.units, "units")
        refuse(self, energy, obstacle(energy, batch.gaps))

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        return conditional_loss(key, Evidence(energy, batch), batch, energy.visible, self.units), carry


def obstacle(energy: Energy, incomplete: Collection[str] = ()) -> str | None:
    """Why `PseudoLikelihood` can't train an energy whose `incomplete` blocks have missing values. None if it can."""
    for name, family in energy.visible.items():
        if family.has_fixed_total:
            return f"each count of the multinomial view {name!r} is fixed by the others and their total. {ADVICE}"
    return evidence_obstacle(energy, incomplete)


def conditional_loss(key: Array, evidence: Evidence, batch: Batch, views: Iterable[str], units: int) -> Array:
    """Minus the log pseudo-likelihood of the observed units of some views, as a mean over the rows."""
    total = jnp.zeros(())
    for i, name in enumerate(views):
        total -= _log_conditionals(jax.random.fold_in(key, i), evidence, batch, name, units).mean()
    return total


def _log_conditionals(key: Array, evidence: Evidence, batch: Batch, name: str, units: int) -> Array:
    """An unbiased estimate of each row's sum of log conditional probabilities over a view's observed units: (rows,)."""
    energy = evidence.bound
    family = energy.blocks[name]
    observed = evidence.observed.get(name, jnp.ones((batch.size, *family.unit_shape), bool))
    unknown = {*energy.hidden, *evidence.observed}
    if energy.structure.form[name].kind == "independent" and energy.structure.neighbours[name].isdisjoint(unknown):
        unread = {hidden: f._reference_state() for hidden, f in energy.hidden.items()}
        natural = jax.vmap(lambda row: energy.natural(name, row | unread))(batch.values)
        return jnp.where(observed, family.log_prob(natural, batch.values[name]), 0).reshape(batch.size, -1).sum(axis=1)

    n_units = math.prod(family.unit_shape)
    n_scored = min(units, n_units)
    unit_key, proposal_key = jax.random.split(key)
    # Evenly spaced units from a random offset: each is equally likely to be scored, and none is scored twice.
    offsets = jax.random.randint(unit_key, (batch.size, 1), 0, n_units)
    sites = (offsets + jnp.arange(n_scored) * n_units // n_scored) % n_units
    others, log_proposal = _alternatives(proposal_key, evidence, batch, name, sites)

    def one_row(values: State, masks: State, sites: Array, others: Array, log_proposal: Array) -> Array:
        x = values[name].reshape(n_units, -1)

        def at(site: Array, value: Array) -> Array:
            changed = jnp.where(jnp.arange(n_units)[:, None] == site, value, x)
            return evidence(values | {name: changed.reshape(family.shape)}, masks)

        log_ratios = jax.vmap(jax.vmap(at, (None, 0)))(sites, others) - evidence(values, masks) - log_proposal
        return -jax.nn.softplus(jax.nn.logsumexp(log_ratios, axis=1))

    elements = evidence.sum.elements * n_scored * others.shape[2]
    found = map_rows(one_row, batch.values, evidence.observed, sites, others, log_proposal, elements=elements)
    is_scored = jnp.take_along_axis(observed.reshape(batch.size, -1), sites, axis=1)
    return jnp.where(is_scored, found, 0).sum(axis=1) * n_units / n_scored


def _alternatives(key: Array, evidence: Evidence, batch: Batch, name: str, sites: Array) -> tuple[Array, Array]:
    """The values that each scored unit is compared with.

    Args:
        key: A random key.
        evidence: Holds the energy.
        batch: The rows.
        name: The view.
        sites: The flat numbers of the scored units, (rows, scored).

    Returns:
        The values, (rows, scored, alternatives, elements of a unit); and their log density under the proposal, less
        that of the unit's own value, (rows, scored, alternatives).
    """
    family = evidence.bound.blocks[name]
    x = jnp.asarray(batch.values[name])
    rows = jnp.arange(batch.size)[:, None]
    if family.n_values:
        values = jnp.asarray(family.values(), x.dtype).reshape(family.n_values, -1)
        own = x.reshape(batch.size, -1, 1, values.shape[1])[rows, sites]
        index = jnp.abs(own - values).sum(axis=-1).argmin(axis=-1)
        others = values[(index[..., None] + jnp.arange(1, family.n_values)) % family.n_values]
        return others, jnp.zeros(others.shape[:-1])

    matched = family.match(batch.means[name], batch.variances[name])
    natural: Natural = jax.tree.map(lambda a: jnp.broadcast_to(a, (_PROPOSALS, *x.shape)), matched)
    draws = family.sample(key, natural)
    log_ratio = family.log_prob(natural, draws) - family.log_prob(matched, x)
    draws, log_ratio = (jnp.moveaxis(a.reshape(_PROPOSALS, batch.size, -1), 0, -1) for a in (draws, log_ratio))
    return jax.lax.stop_gradient((draws[rows, sites][..., None], log_ratio[rows, sites]))
