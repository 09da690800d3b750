"""The posterior of a model given the observed entries of each row, and the choice of how to compute it.

`posterior_for` gives a `Posterior` for one energy or for a stack, and `choose_method` is the one rule that decides
between exact inference, mean field and Gibbs sampling. Tables are NumPy arrays, block -> (rows, *shape), with NaN for
a missing value. They include the model's inputs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple, Protocol, cast, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh._arrays import group_by_mask
from mvh._compiling import with_effort
from mvh._encoded import n_rows
from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import bind
from mvh.energies.marginals import MOST_STATES
from mvh.energies.sampled import sampler_of
from mvh.inference import mean_field, stacked
from mvh.inference.enumeration import (
    MAX_WORK,
    enumerated_draws,
    enumerated_log_evidence,
    enumerated_moments,
    enumeration_groups,
)
from mvh.inference.fixed_totals import allow_missing_counts, cap_totals, restore_totals
from mvh.inference.gaussian_mixture import Masks
from mvh.inference.placement import row_sharding
from mvh.inference.plan import ModelGraph, gibbs_plan, graph_of, mean_field_holds, posterior_plan, solves_exactly
from mvh.inference.rows import MAX_CHUNK_ROWS, RowGroup, Rows, group_rows, is_small, map_rows, missing_units
from mvh.inference.solver import Solver, initialize_chain, solve_rows, with_hidden
from mvh.inference.stacked import StackedEnergy
from mvh.inference.variational import FactorPosterior, linear_factors_of

Method = Literal["exact", "mean_field", "gibbs"]

FIRST_RELEASE = "first_release"
"""The `inference` that chooses as the first release did: with plain mean field, and without `enumeration.py`."""

SAMPLING_FACTOR = 25
"""The chain behind one draw takes this many times `sweeps`."""
GIBBS_SWEEPS = 10
"""The default length of a chain in one layer of a stack, and the least `sweeps` for its variances and draws."""

_VARIANCE_FACTOR = 16
_MEAN_FACTOR = 64
"""The chains that estimate one energy's variances, or its means as well, take these multiples of `sweeps`."""
_SHORT_CHUNK_ROWS = 32
"""The size of a chunk where a row costs too much to pad with many, as it does in a long Markov chain."""


class Moments(NamedTuple):
    """The posterior moments of some blocks, each (rows, *shape)."""

    means: Rows
    variances: Rows
    change: np.ndarray
    """How far each row's mean field moved in its last sweep, (rows,). It is 0 where mean field wasn't used."""


class Posterior(Protocol):
    """A model's distribution over its hidden units and the missing values of some rows."""

    @property
    def sweeps(self) -> int:
        """The number of mean-field sweeps. The lengths of Markov chains are multiples of it."""

    def moments(self, data: Rows, names: tuple[str, ...], *, variance: bool = False) -> Moments:
        """The means of some blocks and, if asked, their variances. The same rows always give the same answer."""

    def sample(self, seed: int, data: Rows, n: int, *, min_chains: int = 0) -> tuple[Rows, Rows | None]:
        """Draw the missing values of each row `n` times.

        Returns:
            View or input -> (at least n, rows, *shape), with the observed values in place; and the views of the same
            Markov chains halfway through, or None if their mixing is not to be checked. If it is, there are at least
            `min_chains` chains over all the rows.
        """

    def sampled_rows(self, data: Rows, *, variance: bool) -> np.ndarray:
        """The numbers of the rows whose `moments` rest on Markov chains that `sample` can check."""


def choose_method(model: Energy | StackedEnergy, inference: str | None = None, held: Collection[str] = ()) -> Method:
    """The most accurate method of inference that a model allows, or the one that is asked for.

    Args:
        model: an energy or a stack.
        inference: "exact", "mean_field" or "gibbs", to insist on it. A stack has no exact method.
        held: the views of an energy that have no missing value, and so need no inference. The others count as wholly
            missing.

    Raises:
        ValueError: if the model doesn't allow the method that is asked for.
    """
    if isinstance(model, StackedEnergy):
        if inference == "gibbs":
            return "gibbs"
        if inference not in (None, "mean_field"):
            raise ValueError(f"A stack's inference must be 'mean_field', 'gibbs' or None; got {inference!r}.")
        obstacle = model.obstacle()
        if obstacle and inference:
            raise ValueError(f"Mean field through a stack needs a closed form. {obstacle}. Use inference='gibbs'.")
        return "gibbs" if obstacle else "mean_field"

    row = {name: np.full((1, *family.shape), 0 if name in held else np.nan) for name, family in model.visible.items()}
    posterior = EnergyPosterior(model, {}, 1, inference)
    method = "exact" if row and posterior._enumerated(row)[0] else posterior._method(held)
    return cast(Method, inference) if inference in get_args(Method) else method


def check_inference(inference: object) -> None:
    """Refuse a value of an energy's `inference` that names no method."""
    if inference is not None and not (isinstance(inference, str) and inference in (*get_args(Method), FIRST_RELEASE)):
        raise ValueError(f"inference must be 'exact', 'mean_field', 'gibbs' or None; got {inference!r}.")


def _mean_field_applies(energy: Energy, free: tuple[str, ...], *, naive: bool) -> bool:
    """Whether mean field can infer these blocks. If it is `naive`, it is that of the first release."""
    return mean_field_holds(graph_of(energy), free) if naive else mean_field.applies(energy, free)


def _refusal(graph: ModelGraph, free: tuple[str, ...], inference: str) -> ValueError:
    """The error for a method that can't infer these blocks."""
    forms = graph.structure.form
    causes = "".join(
        f" {name!r} has no closed-form conditional: {forms[name].reason}."
        for name in free
        if forms[name].kind == "generic"
    )
    needs = (
        f"they are not jointly Gaussian, and enumerating up to {MOST_STATES:,} states of their discrete units doesn't"
        " leave the others independent"
        if inference == "exact"
        else "it needs closed-form conditionals, and couplings that are linear in each block"
    )
    return ValueError(
        f"inference={inference!r} can't infer the blocks {list(free)} together: {needs}.{causes} Use inference=None to"
        " let the model choose, or inference='gibbs'."
    )


@overload
def posterior_for(
    model: StackedEnergy, fill: Rows, *, sweeps: int, inference: str | None = None, few_rows: bool = False
) -> "StackedPosterior": ...
@overload
def posterior_for(
    model: Energy, fill: Rows, *, sweeps: int, inference: str | None = None, few_rows: bool = False
) -> "EnergyPosterior": ...
def posterior_for(
    model: Energy | StackedEnergy, fill: Rows, *, sweeps: int, inference: str | None = None, few_rows: bool = False
) -> Posterior:
    """The posterior of an energy or of a stack.

    Args:
        model: the energy or the stack.
        fill: view or input -> one row, usually the training means. Inference is initialised there, and missing
            inputs take these values.
        sweeps: of mean field. The lengths of Markov chains are multiples of it.
        inference: as for `choose_method`. An energy that can't use it for some rows raises ValueError when it is
            asked about them.
        few_rows: whether the time to compile counts for more than the time to run. An energy then uses short chunks,
            and complete rows get no program of their own.

    Examples:
        >>> import mvh
        >>> class Noisy(mvh.Energy):
        ...     visible, hidden = {"x": mvh.Gaussian(2)}, {"h": mvh.Gaussian(1)}
        ...     def energy(self, s):
        ...         return 0.5 * jnp.sum((s["x"] - s["h"]) ** 2) + 0.5 * jnp.sum(s["h"] ** 2)
        >>> posterior = posterior_for(Noisy(), {"x": np.zeros(2)}, sweeps=1)
        >>> found = posterior.moments({"x": np.array([[2.0, np.nan]])}, ("x",), variance=True)
        >>> print(found.means["x"].round(3), found.variances["x"].round(3))
        [[2. 1.]] [[0.  1.5]]
    """
    if isinstance(model, StackedEnergy):
        return StackedPosterior(model, fill, sweeps, choose_method(model, inference))
    return EnergyPosterior(model, fill, sweeps, inference, few_rows)


def is_exact(energy: Energy) -> bool:
    """Whether every posterior of this energy has a closed form, with no sweeps and no enumeration of views."""
    return not gibbs_plan(graph_of(energy)).rest


@dataclasses.dataclass(frozen=True, eq=False)
class EnergyPosterior:
    """The `Posterior` of one energy. See `posterior_for`.

    The method is chosen for each row, since it depends on which of its values are missing. Unless it is exact,
    variances come from Gibbs sampling, because those of mean field are too small. Every row then uses the same random
    numbers, so its result doesn't depend on the other rows.
    """

    energy: Energy
    fill: Rows
    sweeps: int
    inference: str | None = None
    few_rows: bool = False
    approximation: str | None = None
    """With no `inference`, "gibbs" samples the rows that have no exact method even if mean field applies to them."""
    max_work: float = MAX_WORK
    """With no `inference`, the most that enumeration may cost a row."""
    seed: int = 0
    """Of the chains behind `moments`."""

    def __post_init__(self) -> None:
        check_inference(self.inference)

    def moments(self, data: Rows, names: tuple[str, ...], *, variance: bool = False) -> Moments:
        """See `Posterior.moments`. `names` may have views and hidden blocks."""
        if factors := self.of_factors():
            means, variances, change = factors.moments(data, names)
            return Moments(means, variances if variance else {}, change)

        @functools.cache
        def job(held: frozenset[str]) -> _Job:
            method = self._method(held)
            settings = (self.sweeps, names if variance else ())
            if method != "exact":
                is_brief = self.few_rows and method == "mean_field" and not variance
                return _Job(_MOMENTS[method], (*settings, self._naive), quick=is_brief)
            # An indicator's means may be thousands of numbers a row, which take as long to write as the rest to find.
            indicator = posterior_plan(graph_of(self.energy), held).indicator
            return _Job(_exact_moments, (*settings, None if indicator in names else indicator), quick=True)

        groups, others = self._enumerated(data, self.few_rows)
        if len(others):
            solved = Moments(*self._map(job, _take(data, others), names, one_program=self.few_rows))
            if not groups:
                return solved
        means, variances = enumerated_moments(self.energy, groups, data, self.fill, names, variance=variance)
        found = Moments(means, variances, np.zeros(n_rows(data), np.float32))
        if len(others):
            jax.tree.map(lambda table, part: table.__setitem__(others, part), found, solved)
        return found

    def sample(self, seed: int, data: Rows, n: int, *, min_chains: int = 0) -> tuple[Rows, Rows | None]:
        """See `Posterior.sample`. Each draw is exact, or has a chain of its own."""
        if factors := self.of_factors():
            return factors.sample(seed, data, n), None
        groups, others = self._enumerated(data)
        key = jax.random.key(seed)
        exact = not len(others) or self.inference == "exact" or self._solves_exactly(())
        copies = n if exact else max(n, -(-min_chains // n_rows(data)))
        if len(others):
            rows = _repeat(_take(data, others), copies)
            halfway, final = (_by_copy(x, copies) for x in self.chains(key, rows, SAMPLING_FACTOR * self.sweeps))
        if groups:
            # Exact draws are independent, so each can stand for the next one's state halfway through.
            drawn = enumerated_draws(jax.random.fold_in(key, 2**31), self.energy, groups, data, self.fill, copies + 1)
            before, after = ({name: x[part].copy() for name, x in drawn.items()} for part in np.s_[:-1, 1:])
            for name in drawn if len(others) else ():
                before[name][:, others] = halfway[name]
                after[name][:, others] = final[name]
            halfway, final = before, after
        return final, None if exact else {name: halfway[name] for name in self.energy.visible}

    def sampled_rows(self, data: Rows, *, variance: bool) -> np.ndarray:
        """See `Posterior.sampled_rows`. Only rows with missing values count."""
        if self._solves_exactly(()) or self.of_factors():
            return np.zeros(0, int)
        graph = graph_of(self.energy)
        outside_core = gibbs_plan(graph).rest
        others = self._enumerated(data)[1]
        complete = _complete_views({name: np.isnan(data[name]) for name in graph.visible})
        sampled = np.zeros(len(complete), bool)
        for same in group_by_mask(complete[others]):
            held = frozenset(itertools.compress(graph.visible, complete[others[same[0]]]))
            if len(held) < len(graph.visible) and not held.issuperset(outside_core) and self.inference != "exact":
                sampled[others[same]] = variance or self._method(held) == "gibbs"
        return np.flatnonzero(sampled)

    def methods(self, data: Rows) -> np.ndarray:
        """The method behind each row's means, (rows,)."""
        found = np.full(n_rows(data), "exact", object)
        others = self._enumerated(data, self.few_rows)[1]
        for held, rows in self._held(self._missing(data), self.few_rows):
            if len(rows := np.intersect1d(rows, others)):
                found[rows] = self._method(held)
        return found

    def chains(self, key: Array, data: Rows, sweeps: int) -> tuple[Rows, Rows]:
        """Each row's views with their missing values drawn by its own chain: after half of `sweeps`, and after all."""
        # The key is split inside the compiled chunk: splitting it here would compile for each number of rows.
        words = np.asarray(jax.random.key_data(key))
        numbers = np.arange(n_rows(data), dtype=words.dtype)
        seeds = np.column_stack([np.broadcast_to(words, (len(numbers), len(words))), numbers])
        halfway, final = self._map(lambda _: _Job(_chain, (sweeps, self._naive)), data, tuple(data), seeds)
        return halfway, final

    def has_log_prob(self, data: Rows) -> bool:
        """Whether `log_prob` can be computed for these rows."""
        return self._solves_exactly(()) or not len(self._enumerated(self._with_blank_rows(data))[1])

    def log_prob(self, data: Rows) -> np.ndarray:
        """The exact log-probability of each row's observed entries, (rows,).

        Raises:
            ValueError: unless `has_log_prob`.
        """
        rows = self._with_blank_rows(data)
        if self._solves_exactly(()):
            # Complete rows take the program of the others: one that holds a view fixed leaves out its base measure.
            (evidence,) = self._map(lambda _: _Job(_log_evidence, (), quick=True), rows, (), one_program=True)
        else:
            groups, others = self._enumerated(rows)
            if len(others):
                raise _refusal(graph_of(self.energy), tuple(self.energy.blocks), "exact")
            evidence = enumerated_log_evidence(self.energy, groups, rows, self.fill)
        n = n_rows(data)
        return evidence[:n].astype(float) - evidence[n:]

    def _with_blank_rows(self, data: Rows) -> Rows:
        """Append a row that observes nothing, which gives log Z. If there are inputs, each row needs its own."""
        inputs = inputs_of(self.energy)
        blank = {
            name: x if name in inputs else np.full_like(x if inputs else x[:1], np.nan) for name, x in data.items()
        }
        return {name: np.concatenate([x, blank[name]]) for name, x in data.items()}

    # Choosing a method.

    def of_factors(self) -> FactorPosterior | None:
        """The Gaussian form of mean field, if the energy is a `LinearFactors` term that has no exact method."""
        method = self.inference or self.approximation
        if method not in (None, "mean_field") or sampler_of(self.energy) or self._solves_exactly(()):
            return None
        term = linear_factors_of(self.energy)
        return None if term is None else FactorPosterior(term, self.fill, self.sweeps)

    @property
    def _naive(self) -> bool:
        return self.inference == FIRST_RELEASE

    def _solves_exactly(self, held: Collection[str]) -> bool:
        """Whether a `Solver` is exact with these views held."""
        graph = graph_of(self.energy)
        return not self._needs_own_kernel(held) and solves_exactly(graph, posterior_plan(graph, held), held)

    def _needs_own_kernel(self, held: Collection[str]) -> bool:
        """Whether a block that has a user's kernel is free when these views are held, and so must be sampled."""
        return not sampler_of(self.energy).keys() <= set(held)

    def _method(self, held: Collection[str]) -> Method:
        """The method of a `Solver` with these views held. Mean field with a single factor is exact."""
        if self.inference == "gibbs" or self._needs_own_kernel(held):
            return "gibbs"
        if self._solves_exactly(held):
            return "exact"
        graph = graph_of(self.energy)
        free = tuple(name for name in graph.blocks if name not in held)
        applies = _mean_field_applies(self.energy, free, naive=self._naive)
        if self.inference == "exact" or (self.inference == "mean_field" and not applies):
            raise _refusal(graph, free, self.inference)
        return "mean_field" if applies and (self.inference or self.approximation) != "gibbs" else "gibbs"

    def _enumerated(self, data: Rows, one_program: bool = False) -> tuple[list[RowGroup], np.ndarray]:
        """The groups of rows that are enumerated, and the numbers of the rows that are left to a `Solver`."""
        groups = []
        if self.inference in (None, "exact") and not self._solves_exactly(()):
            insists = self.inference == "exact"
            missing = self._missing(data)
            inexact = [
                rows
                for held, rows in self._held(missing, one_program)
                if not self._solves_exactly(held) and not self._needs_own_kernel(held)
            ]
            groups = enumeration_groups(
                graph_of(self.energy),
                missing,
                np.concatenate([np.zeros(0, int), *inexact]),
                math.inf if insists else self.max_work,
                one_program=one_program and not insists,
            )
        left = np.ones(n_rows(data), bool)
        for group in groups:
            left[group.rows] = False
        return groups, np.flatnonzero(left)

    def _missing(self, data: Rows) -> Rows:
        return {name: missing_units(family, data[name]) for name, family in self.energy.visible.items()}

    def _held(self, missing: Rows, one_program: bool) -> Iterator[tuple[frozenset[str], np.ndarray]]:
        """Each set of views that a `Solver` holds fixed, with the numbers of its rows."""
        graph = graph_of(self.energy)
        complete = _complete_views(missing)
        # Where exact inference is insisted on, it may apply only because a view is complete.
        may_merge = self.inference != "exact" or self._solves_exactly(())
        if not posterior_plan(graph).rest or (one_program and may_merge):
            complete[:] = False  # In closed form, knowing that a view is complete would save nothing.
        elif may_merge and mean_field_holds(graph, tuple(graph.blocks)):
            complete &= complete.all(axis=1, keepdims=True)  # Two programs serve every pattern.
        for rows in group_by_mask(complete):
            yield frozenset(itertools.compress(missing, complete[rows[0]])), rows

    # Running a `Solver` on rows.

    def _map(
        self,
        job: "Callable[[frozenset[str]], _Job]",
        data: Rows,
        names: tuple[str, ...],
        extra: np.ndarray | None = None,
        *,
        one_program: bool = False,
    ) -> tuple:
        """Run `job(the complete views)` on every row. Of each dict in its results, keep the blocks in `names`."""

        def of_chunk(chunk: RowGroup, values: Rows, free: Rows, extra: np.ndarray | None) -> tuple:
            own = job(chunk.context)
            quick = own.quick and is_small(data, 0 if chunk.shared else dense)
            run = with_effort(_run, _STATIC_ARGUMENTS, quick=quick)
            found = run(own, chunk.context, self.energy, values, free, extra, self.seed, len(chunk.rows))
            return tuple({k: x[k] for k in names if k in x} if isinstance(x, dict) else x for x in found)

        graph = graph_of(self.energy)
        dense = sum(graph.blocks[name].size for name in posterior_plan(graph).dense)
        views = self.energy.visible
        fill = {name: self.fill[name] for name in inputs_of(self.energy) | views}
        return map_rows(
            of_chunk, self._groups(data, one_program), views, data, fill, extra, sharding=row_sharding(self.energy)
        )

    def _groups(self, data: Rows, one_program: bool) -> Iterator[RowGroup]:
        """Group the rows by which views are held fixed, which is each group's context, and then by their masks."""
        graph = graph_of(self.energy)
        plan = posterior_plan(graph)
        missing = self._missing(data)
        for held, rows in self._held(missing, one_program):
            is_sampled = self._method(held) == "gibbs" and not self._naive
            generic = any(form.kind == "generic" for name, form in graph.structure.form.items() if name not in held)
            yield from group_rows(
                missing,
                rows,
                factorised=[(name,) for name in missing if name in (*plan.dense, *plan.diagonal)],
                width=sum(family.size for family in graph.blocks.values()),
                dense=0,  # `solve_rows` takes a few rows at a time if each has its own factorisation.
                max_rows=_SHORT_CHUNK_ROWS if is_sampled or generic or self.few_rows else MAX_CHUNK_ROWS,
                context=held,
            )


@dataclasses.dataclass(frozen=True, eq=False)
class StackedPosterior:
    """The `Posterior` of a stack. See `posterior_for`.

    Variances and draws always come from sampling. Under mean field they respect each layer's top-down weights, so
    that they describe the same model as the means.
    """

    stack: StackedEnergy
    fill: Rows
    sweeps: int
    method: Method

    def layer_means(self, data: Rows) -> tuple[list[Rows], np.ndarray]:
        """The mean of every block of each of the stack's `parts`, and `Moments.change`."""
        return stacked.layer_means(self.stack, data, self.sweeps, gibbs=self.method == "gibbs")

    def moments(self, data: Rows, names: tuple[str, ...], *, variance: bool = False) -> Moments:
        """See `Posterior.moments`. `names` are views of the bottom level."""
        layers, change = self.layer_means(data)
        views = self.stack.views_at(0, layers)
        means = {name: views[name] for name in names}
        if not variance:
            return Moments(means, {}, change)
        sweeps = max(self.sweeps, GIBBS_SWEEPS)
        variances = stacked.view_variances(self.stack, data, means, sweeps, always_clamp=self.method == "gibbs")
        return Moments(means, variances, change)

    def sample(self, seed: int, data: Rows, n: int, *, min_chains: int = 0) -> tuple[Rows, None]:
        """See `Posterior.sample`."""
        rows = _repeat(data, n)
        sweeps = SAMPLING_FACTOR * max(self.sweeps, GIBBS_SWEEPS)
        found = stacked.view_draws(jax.random.key(seed), self.stack, rows, sweeps, always_clamp=self.method == "gibbs")
        found |= {name: np.where(np.isnan(rows[name]), self.fill[name], rows[name]) for name in self.stack.inputs}
        return _by_copy(found, n), None

    def sampled_rows(self, data: Rows, *, variance: bool) -> np.ndarray:
        """No rows: the mixing of a stack's chains is not checked."""
        return np.zeros(0, int)


# Shorthands for one question about one energy. They choose their method as the first release did.


def moments(
    energy: Energy, data: Rows, fill: Rows, names: tuple[str, ...], *, sweeps: int, variance: bool, few: bool = False
) -> Moments:
    """`Posterior.moments` of an energy. `few` is the `few_rows` of `posterior_for`."""
    return EnergyPosterior(energy, fill, sweeps, FIRST_RELEASE, few).moments(data, names, variance=variance)


def draws(key: Array, energy: Energy, data: Rows, fill: Rows, *, sweeps: int) -> tuple[Rows, Rows]:
    """`EnergyPosterior.chains`."""
    return EnergyPosterior(energy, fill, sweeps, FIRST_RELEASE).chains(key, data, sweeps)


def exact_log_likelihood(energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """`EnergyPosterior.log_prob`."""
    return EnergyPosterior(energy, fill, 1, FIRST_RELEASE).log_prob(data)


# The compiled work on one chunk of one energy's rows.


class _Job(NamedTuple):
    """`function(solver, state, free, seed, *settings)` takes one example. The settings are compile-time constants."""

    function: Callable[..., tuple]
    settings: tuple
    quick: bool = False
    """Whether to compile it with little optimisation for a small table. That suits a job that takes few passes."""


_STATIC_ARGUMENTS = (0, 1)


@functools.partial(jax.jit, static_argnums=_STATIC_ARGUMENTS)
def _run(
    job: _Job,
    held: frozenset[str],
    energy: Energy,
    values: State,
    free: Masks,
    seeds: Any,
    seed: int,
    count: Any = None,
) -> tuple:
    """Run a job on a chunk of `count` rows and padding. Each row has its entry of `seeds` or, if None, `seed`."""

    def one(solver: Solver, free: Masks, values: State, own: Any) -> tuple:
        example = with_hidden(energy.hidden, values, free)
        return job.function(solver, *example, seed if own is None else own, *job.settings)

    with jax.default_matmul_precision("highest"):
        return solve_rows(allow_missing_counts(bind(energy)), held, one, free, values, seeds, count=count)


def _exact_moments(
    solver: Solver,
    state: State,
    free: Masks,
    _: Array,
    sweeps: int,
    with_variance: tuple[str, ...],
    omitted: str | None = None,
) -> tuple[State, State, Array]:
    found = solver.infer(cap_totals(solver.energy, state, free), free, sweeps, with_variance)
    means, variances = restore_totals(solver.energy, state, free, found.means, found.variances)
    means = {name: x for name, x in means.items() if name != omitted}
    # A block that is held has no variance.
    return means, {name: variances.get(name, jnp.zeros_like(means[name])) for name in with_variance}, found.change


def _mean_field_moments(
    solver: Solver, state: State, free: Masks, seed: Array, sweeps: int, with_variance: tuple[str, ...], naive: bool
) -> tuple[State, State, Array]:
    energy = solver.energy
    found = solver.infer(cap_totals(energy, state, free), free, sweeps, naive=naive)
    means, _unused = restore_totals(energy, state, free, found.means, {})
    if not with_variance:
        return means, {}, found.change
    chain = solver.gibbs_moments(
        jax.random.key(seed),
        initialize_chain(energy, found.means, free),
        free,
        _VARIANCE_FACTOR * sweeps,
        adapt=not naive,
    )
    sampled, variances = restore_totals(energy, state, free, *chain)
    # Give the expected squared distance from the mean that is reported, which is that of mean field.
    return means, {name: variances[name] + (sampled[name] - means[name]) ** 2 for name in with_variance}, found.change


def _gibbs_moments(
    solver: Solver, state: State, free: Masks, seed: Array, sweeps: int, with_variance: tuple[str, ...], naive: bool
) -> tuple[State, State, Array]:
    energy = solver.energy
    initial = initialize_chain(energy, cap_totals(energy, state, free), free)
    chain = solver.gibbs_moments(jax.random.key(seed), initial, free, _MEAN_FACTOR * sweeps, adapt=not naive)
    means, variances = restore_totals(energy, state, free, *chain)
    return means, {name: variances[name] for name in with_variance}, jnp.zeros(())


_MOMENTS: dict[Method, Callable[..., tuple]] = {
    "mean_field": _mean_field_moments,
    "gibbs": _gibbs_moments,
}


def _chain(solver: Solver, state: State, free: Masks, seed: Array, sweeps: int, naive: bool) -> tuple[State, State]:
    """The state halfway and at the end. `seed` is the data of a key, followed by the number of the row."""
    key = jax.random.fold_in(jax.random.wrap_key_data(seed[:-1]), seed[-1])
    factorisation = solver.factorise(free)
    if solver.exact:
        state = solver.step(key, factorisation, state, free)
        return state, state
    return solver.chain(key, factorisation, initialize_chain(solver.energy, state, free), free, sweeps, adapt=not naive)


def _log_evidence(solver: Solver, state: State, free: Masks, _: Array) -> tuple[Array]:
    return (solver.log_evidence(solver.factorise(free), state, free),)


def _complete_views(missing: Rows) -> np.ndarray:
    """(rows, blocks): whether each block has no missing value."""
    return np.stack([~mask.reshape(len(mask), -1).any(axis=1) for mask in missing.values()], axis=1)


def _take(data: Rows, rows: np.ndarray) -> Rows:
    """The rows with these increasing numbers."""
    return data if len(rows) == n_rows(data) else {name: x[rows] for name, x in data.items()}


def _repeat(data: Rows, copies: int) -> Rows:
    return {name: np.concatenate([x] * copies) for name, x in data.items()}


def _by_copy(rows: Rows, copies: int) -> Rows:
    """Give results for `_repeat(data, copies)` the shape (copies, rows, *shape)."""
    return {name: x.reshape(copies, -1, *x.shape[1:]) for name, x in rows.items()}
