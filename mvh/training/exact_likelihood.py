"""Maximum likelihood with no sampling, for energies whose log Z is a closed form or an affordable sum."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State, inputs_of
from mvh.inference.plan import graph_of
from mvh.training.batches import Batch
from mvh.training.exact_sums import ADVICE, Evidence, evidence_obstacle, exact_sum, map_rows, refuse
from mvh.training.trainer import Carry, Trainer

_CHEAP_ELEMENTS = 2**21
"""A step whose sums hold this many numbers takes about as long as one of the trainers that sample."""


class ExactLikelihood(Trainer):
    """Maximum likelihood, by the exact gradient. The loss is the mean negative log-likelihood of a row, in nats.

    It needs an exact log Z: few hidden states, few visible states, jointly Gaussian blocks, or a mixture. Missing
    values are summed out exactly. With inputs or multinomial views, each row has a log Z of its own.

    Examples:
        >>> import mvh
        >>> model = mvh.zoo.RBM(10, trainer=mvh.ExactLikelihood())
    """

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        refuse(self, energy, obstacle(energy, batch.gaps))

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        evidence = Evidence(energy, batch)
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
        return jnp.mean(log_z - log_evidence), carry


def obstacle(energy: Energy, incomplete: Collection[str] = ()) -> str | None:
    """Why `ExactLikelihood` can't train an energy whose `incomplete` blocks have missing values. None if it can."""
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
