"""Maximum likelihood with no sampling, for energies whose log Z is a closed form or an affordable sum."""

import math
import numbers
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State, inputs_of
from mvh.inference.plan import graph_of
from mvh.training import pseudo_likelihood
from mvh.training.batches import Batch
from mvh.training.exact_sums import ADVICE, Evidence, evidence_obstacle, exact_sum, map_rows, refuse
from mvh.training.mixtures import MixtureLikelihood, sole_mixture
from mvh.training.trainer import Carry, Trainer

_CHEAP_ELEMENTS = 2**21
"""A step whose sums hold this many numbers takes about as long as one of the trainers that sample."""
_UNITS = 4
"""How many units of each view are predicted in a row, unless the energy is a mixture term, which predicts them all."""


class ExactLikelihood(Trainer):
    """Maximum likelihood, by the exact gradient. The loss is the mean negative log-likelihood of a row, in nats.

    It needs an exact log Z: few hidden states, few visible states, jointly Gaussian blocks, or a mixture. Missing
    values are summed out exactly. With inputs or multinomial views, each row has a log Z of its own.

    Args:
        prediction: The share of the loss, from 0 to 1, that goes to predicting each unit from the rest of its row, as
            in `PseudoLikelihood`. The units of a target view count more there. Multinomial views are left out of it.

    Examples:
        >>> import mvh
        >>> model = mvh.zoo.RBM(10, trainer=mvh.ExactLikelihood())
    """

    prediction = 0.0  # A subclass's constructor needn't set it.

    def __init__(self, *, prediction: float = 0.0) -> None:
        self.prediction = prediction

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        if not (isinstance(self.prediction, numbers.Real) and 0 <= float(self.prediction) <= 1):
            raise ValueError(f"prediction must be a number from 0 to 1; got {self.prediction!r}.")
        refuse(self, energy, obstacle(energy, batch.gaps))

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        weights = _prediction_weights(energy, batch) if self.prediction else {}
        if term := sole_mixture(energy):
            mixture = MixtureLikelihood(term, batch.values, batch.gaps, key)
            joint = -mixture.log_likelihood().mean()
            conditionals = [-mixture.log_conditionals(name).mean() for name in weights]
        else:
            evidence = Evidence(energy, batch)
            joint = _negative_log_likelihood(energy, evidence, batch)
            conditionals = [
                pseudo_likelihood.conditional_loss(jax.random.fold_in(key, i), evidence, batch, [name], _UNITS)
                for i, name in enumerate(weights)
            ]
        if not weights:
            return joint, carry
        predictions = jnp.array(list(weights.values())) @ jnp.array(conditionals)
        return (1 - self.prediction) * joint + self.prediction * predictions, carry


def _prediction_weights(energy: Energy, batch: Batch) -> dict[str, float]:
    """View -> the weight of predicting one of its units. A target's grows as the root of the others' number."""
    widths = {name: math.prod(f.unit_shape) for name, f in energy.visible.items() if not f.has_fixed_total}
    of_target = sum(widths.get(name, 0) for name in batch.target)
    extra = math.sqrt((sum(widths.values()) - of_target) / max(of_target, 1))
    return {name: 1 + extra * (name in batch.target) for name in widths}


def _negative_log_likelihood(energy: Energy, evidence: Evidence, batch: Batch) -> Array:
    """The mean over the rows, by the exact sums that the energy's structure allows."""
    partition = exact_sum(graph_of(energy), energy.visible, masked=False)
    assert partition is not None
    # Z is conditional on the inputs and on the totals of multinomial views, none of whose units are observed.
    conditions = {name: batch.values[name] for name in _conditions(energy)}
    unobserved = {name: jnp.zeros(f.unit_shape, bool) for name, f in energy.visible.items() if name in conditions}

    def log_partition(given: State) -> Array:
        with jax.default_matmul_precision("highest"):
            return partition.log_sum(evidence.bound, given, unobserved)

    log_z = map_rows(log_partition, conditions, elements=partition.elements) if conditions else log_partition({})
    log_evidence = map_rows(evidence, batch.values, evidence.observed, elements=evidence.sum.elements)
    return jnp.mean(log_z - log_evidence)


def obstacle(energy: Energy, incomplete: Collection[str] = ()) -> str | None:
    """Why `ExactLikelihood` can't train an energy whose `incomplete` blocks have missing values. None if it can."""
    if sole_mixture(energy):
        return None
    if exact_sum(graph_of(energy), energy.visible, masked=False) is None:
        return f"its log Z has no closed form, and too many states to sum. {ADVICE}, or use fewer discrete hidden units"
    return evidence_obstacle(energy, incomplete)


def is_cheap(energy: Energy, incomplete: Collection[str] = (), batch_size: int = 100) -> bool:
    """Whether `ExactLikelihood` can train the energy, with steps that cost no more than those of a Markov chain."""
    if obstacle(energy, incomplete):
        return False
    graph = graph_of(energy)
    partition = exact_sum(graph, graph.visible, masked=False)
    evidence = exact_sum(graph, [name for name in graph.visible if name in incomplete], masked=True)
    assert partition is not None and evidence is not None
    partitions = batch_size if _conditions(energy) else 1
    return partitions * partition.elements + batch_size * evidence.elements <= _CHEAP_ELEMENTS


def _conditions(energy: Energy) -> list[str]:
    """The blocks of a row on which its log Z depends."""
    return [*inputs_of(energy), *(name for name, family in energy.visible.items() if family.has_fixed_total)]
