"""Energies on top of each other, and inference through them.

The private hidden blocks of each view are a view of the level above. There are two methods:

- Mean field goes up, through each energy on its own. Then, for each view that is wholly missing, what the level above
  inferred for its private blocks comes down into the view's field.
- Sampling takes the three steps of Kang and Choi (2011, section 3.3): sample up, run the top level, and come down.

The classes take one example. The functions at the end run them on tables, for `posterior.StackedPosterior`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh._compiling import quick_jit, with_effort
from mvh._encoded import n_rows
from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.family_parameters import with_learned
from mvh.energies.marginals import summed_out
from mvh.families import Gaussian
from mvh.families.base import Natural, extra_of
from mvh.inference.gaussian_mixture import Masks
from mvh.inference.placement import row_sharding
from mvh.inference.plan import InferencePlan, graph_of, mean_field_holds, posterior_plan
from mvh.inference.rows import (
    MAX_CHUNK_ROWS,
    RowGroup,
    Rows,
    group_rows,
    is_all_or_nothing,
    is_small,
    map_rows,
    missing_units,
)
from mvh.inference.solver import Solver, initialize_chain, vmap_masks, with_hidden

Value = TypeVar("Value")

_CHAINS = 16
"""How many runs of the three steps estimate one variance."""


class Link(NamedTuple):
    """How one view is passed up a level."""

    view: tuple[str, ...]
    """Its visible blocks."""
    private: tuple[str, ...]
    """The hidden blocks that are coupled to this view alone."""
    upper: tuple[str, ...]
    """The name of each private block in the level above."""

    def is_absent(self, free: Masks) -> Array:
        """Whether nothing of the view is observed in one example."""
        return jnp.all(jnp.array([free[name].all() for name in self.view]))


class LevelViews(NamedTuple):
    """The views of one level for one example, and their missing units."""

    values: State
    free: dict[str, Array]


class StackLayer(nnx.Module):
    """One energy of a stack. A level is one layer, or several side by side that have different views.

    Args:
        energy: the layer's energy.
        level: 0 at the bottom.
        links: the views that have private blocks in the level above.
        fill: view or input -> its training mean.
        joint: whether the layer has several views. If it has only one, it knows nothing about that view when it is
            missing, so the top-down weight is not learned.
    """

    def __init__(
        self, energy: Energy, level: int, links: Sequence[Link], fill: Mapping[str, np.ndarray], *, joint: bool
    ) -> None:
        self.energy = energy
        self.level = level
        self.links = tuple(links)
        self.fill = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(fill[name])) for name in (*energy.visible, *inputs_of(energy))}
        )
        self.trust = (nnx.Param if joint else nnx.Variable)(jnp.ones(len(links)))
        """The top-down weight of each link. The layer's own inference has one minus that."""

    def initial_state(self, views: LevelViews) -> tuple[State, Masks]:
        """Its own blocks among a level's views, with missing values at their training means, and its hidden blocks."""
        free = {name: views.free[name] for name in self.energy.visible}
        filled = {
            name: jnp.where(family.per_element(free[name]), self.fill[name][...], views.values[name])
            for name, family in self.energy.visible.items()
        }
        return with_hidden(self.energy.hidden, filled, free)

    def pass_up(self, state: State, free: Masks, above: LevelViews) -> None:
        """Add its private blocks to the views of the level above. They are missing there if their view is absent."""
        for link in self.links:
            for private, upper in zip(link.private, link.upper, strict=True):
                above.values[upper] = state[private]
                above.free[upper] = jnp.full(self.energy.hidden[private].unit_shape, link.is_absent(free))


class StackedEnergy(nnx.Module):
    """The layers of a stack, from the bottom up, as `parts`."""

    def __init__(self, parts: Sequence[StackLayer]) -> None:
        self.parts = nnx.List(parts)

    @property
    def visible(self) -> Blocks:
        """The views of the bottom level."""
        bottom = [layer for layer in self.parts if layer.level == 0]
        return Blocks({name: family for layer in bottom for name, family in layer.energy.visible.items()})

    @property
    def inputs(self) -> Blocks:
        """The blocks that the bottom level is conditioned on. An upper level may be conditioned on them too."""
        return inputs_of(self.parts[0].energy)

    @property
    def depth(self) -> int:
        """The number of levels."""
        return self.parts[-1].level + 1

    def views_at(self, level: int, by_layer: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
        """Pick the views of one level out of some results, which have a mapping of blocks for each layer."""
        pairs = zip(self.parts, by_layer, strict=True)
        return {name: found[name] for layer, found in pairs if layer.level == level for name in layer.energy.visible}

    def constrain(self) -> None:
        """Apply each energy's constraints, and keep the top-down weights within [0, 1]. It runs after each update."""
        for layer in self.parts:
            layer.energy.constrain()
            layer.trust[...] = layer.trust[...].clip(0, 1)

    def obstacle(self) -> str | None:
        """The layer in which mean field has no closed form, as part of an error message. None if there is none."""
        for layer in self.parts:
            graph = graph_of(layer.energy)
            forms = {graph.structure.form[name].kind for link in layer.links for name in link.view}
            if not mean_field_holds(graph, tuple(graph.blocks)) or forms - {"independent"}:
                return f"{type(layer.energy).__name__}, in layer {layer.level + 1}, has none: see mvh.describe(energy)"
        return None


class StackedMeanField(NamedTuple):
    """The result of mean field for one example."""

    means: list[State]
    """Every block of each layer."""
    naturals: dict[str, Natural]
    """The predictive distributions of the bottom views."""
    change: Array
    """The largest `Solution.change` among the layers."""


class StackedSolver:
    """Mean field through a stack. Make and use it inside one `jit`."""

    def __init__(self, stack: StackedEnergy) -> None:
        self.stack = stack
        self.solvers_at = [Solver.by_inputs(layer.energy) for layer in stack.parts]

    def mean_field(self, values: State, free: Masks, sweeps: int, *, calibrated: bool = False) -> StackedMeanField:
        """One pass up and one pass down. It is differentiable.

        Args:
            values: one example of the bottom views and the inputs.
            free: the missing units of the bottom views.
            sweeps: of mean field in each layer.
            calibrated: whether to compute the variances of the bottom Gaussian views that are inferred exactly.
                Otherwise `naturals` gives them the variance 1.
        """
        stack = self.stack
        solvers = [solver_at(values) for solver_at in self.solvers_at]
        levels = _empty_levels(stack, values, free)
        means: list[State] = []
        naturals: list[dict[str, Natural]] = []
        masks: list[Masks] = []
        changes: list[Array] = []
        for layer, solver in zip(stack.parts, solvers, strict=True):
            state, mask = layer.initial_state(levels[layer.level])
            views = with_learned(layer.energy, layer.energy.visible)
            needs_all = calibrated and layer.level == 0
            with_variance = tuple(name for name, f in views.items() if needs_all or not isinstance(f, Gaussian))
            state, natural, variances, change = solver.infer(state, mask, sweeps, with_variance)
            for name, family in views.items():
                if name not in natural:
                    variance = variances[name] + 1e-4 if name in with_variance else jnp.ones(family.shape)
                    natural[name] = family.match(state[name], variance)
            layer.pass_up(state, mask, levels[layer.level + 1])
            means.append(state)
            naturals.append(natural)
            masks.append(mask)
            changes.append(change)

        for i, layer in reversed(list(enumerate(stack.parts))):
            above = stack.views_at(layer.level + 1, means)
            means[i], naturals[i] = _top_down_update(layer, solvers[i].energy, means[i], naturals[i], masks[i], above)
        return StackedMeanField(means, stack.views_at(0, naturals), jnp.max(jnp.array(changes)))


def _top_down_update(
    layer: StackLayer, energy: BoundEnergy, state: State, naturals: dict[str, Natural], free: Masks, above: State
) -> tuple[State, dict[str, Natural]]:
    """Move each absent view towards its conditional given the private values that the level above inferred.

    The shared units keep what the observed views told them. Inferring them again, with the private units clamped,
    would treat a guess from above as evidence.
    """
    means = dict(state)
    naturals = dict(naturals)
    for link, weight in zip(layer.links, layer.trust[...], strict=True):
        absent = link.is_absent(free)
        from_above = {private: above[upper] for private, upper in zip(link.private, link.upper, strict=True)}
        for name in link.view:
            if energy.structure.neighbours[name].isdisjoint(from_above):
                continue
            top_down = energy.natural(name, state | from_above)
            naturals[name] = _interpolate(naturals[name], top_down, weight * absent)
            means[name] = jnp.where(absent, energy.blocks[name].mean(naturals[name]), state[name])
        means |= {name: state[name] + weight * absent * (x - state[name]) for name, x in from_above.items()}
    return means, naturals


def _interpolate(own: Natural, other: Natural, weight: Array) -> Natural:
    """Interpolate two distributions: their fields or, if they have precisions, their locations and variances."""
    if own.precision is None or other.precision is None:
        return own._replace(field=own.field + weight * (other.field - own.field))
    if extra_of(own):  # A double ReLU has no single location.
        return jax.tree.map(lambda a, b: a + weight * (b - a), own, other)
    location = (1 - weight) * own.field / own.precision + weight * other.field / other.precision
    variance = (1 - weight) / own.precision + weight / other.precision
    return Natural(location / variance, 1 / variance)


class StackedSampler:
    """Gibbs sampling through a stack. Make and use it inside one `jit`.

    Args:
        stack: the model.
        sweeps: the length of each layer's chain.
        all_or_nothing: whether each bottom view is known to be either complete or wholly missing.
    """

    def __init__(self, stack: StackedEnergy, sweeps: int, *, all_or_nothing: bool) -> None:
        self.stack = stack
        self.sweeps = sweeps
        self.all_or_nothing = all_or_nothing
        self.solvers_at = [Solver.by_inputs(layer.energy) for layer in stack.parts]

    def up(self, key: Array, values: State, free: Masks) -> list[LevelViews]:
        """The views of each level for one example. A view's private units are drawn if any of it is observed."""
        levels = _empty_levels(self.stack, values, free)
        for i, layer in enumerate(self.stack.parts):
            if not layer.links:
                continue
            solver = self.solvers_at[i](values)
            sweeps = self.sweeps
            if (self.all_or_nothing or layer.level > 0) and _one_sweep_is_exact(layer, solver.energy):
                solver = _without_core(solver)
                sweeps = 1
            state, mask = layer.initial_state(levels[layer.level])
            state = _draw(jax.random.fold_in(key, i), solver, state, mask, sweeps)
            layer.pass_up(state, mask, levels[layer.level + 1])
        return levels

    def run(
        self, key: Array, values: State, free: Masks, averaged: Literal["all", "bottom", "none"], *, always_clamp: bool
    ) -> tuple[list[State], State]:
        """Sample up, run the top level, and come down, for one example.

        Args:
            key: a random key.
            values: one example of the bottom views and the inputs.
            free: the missing units of the bottom views.
            averaged: the levels that give the mean of their chain. The others give its last draw.
            always_clamp: whether the private units of an absent view are always clamped to what the level above found.
                Otherwise the probability of that is the link's top-down weight.

        Returns:
            Every block of each layer, and the variances of the bottom views if those were averaged.
        """
        up_key, key = jax.random.split(key)
        levels = self.up(up_key, values, free)
        states: list[State] = [{} for _ in self.stack.parts]
        view_variances: State = {}
        for i, layer in reversed(list(enumerate(self.stack.parts))):
            clamp_key, chain_key = jax.random.split(jax.random.fold_in(key, i))
            state, mask = layer.initial_state(levels[layer.level])
            mask = dict(mask)
            uniforms = jax.random.uniform(clamp_key, (len(layer.links),))
            for link, uniform, weight in zip(layer.links, uniforms, layer.trust[...], strict=True):
                clamped = link.is_absent(mask) if always_clamp else link.is_absent(mask) & (uniform < weight)
                for private, upper in zip(link.private, link.upper, strict=True):
                    state[private] = jnp.where(clamped, levels[layer.level + 1].values[upper], state[private])
                    mask[private] &= ~clamped

            solver = self.solvers_at[i](values)
            if any(solver.plan.indicator in link.private for link in layer.links):
                solver = _without_core(solver)
            if averaged == "all" or (averaged == "bottom" and layer.level == 0):
                initial = initialize_chain(solver.energy, state, mask)
                states[i], variances = solver.gibbs_moments(chain_key, initial, mask, self.sweeps)
                if layer.level == 0:
                    view_variances |= {name: variances[name] for name in layer.energy.visible}
            else:
                states[i] = _draw(chain_key, solver, state, mask, self.sweeps)
            levels[layer.level].values.update({name: states[i][name] for name in layer.energy.visible})
        return states, view_variances


def _empty_levels(stack: StackedEnergy, values: State, free: Masks) -> list[LevelViews]:
    """The bottom views, and an empty place for those of each level above."""
    return [LevelViews(dict(values), dict(free)), *(LevelViews({}, {}) for _ in range(stack.depth))]


def _without_core(solver: Solver) -> Solver:
    """A solver for plain block Gibbs. Unlike enumeration, it lets binary units be clamped to their means."""
    return Solver(solver.energy, plan=InferencePlan.without_core(solver.energy))


def _draw(key: Array, solver: Solver, state: State, free: Masks, sweeps: int) -> State:
    return solver.draw(key, solver.factorise(free), initialize_chain(solver.energy, state, free), free, sweeps)


def _one_sweep_is_exact(layer: StackLayer, energy: BoundEnergy) -> bool:
    """Whether one sweep draws every private block exactly, once its view is complete."""
    structure = energy.structure
    return all(
        structure.neighbours[name] <= set(link.view) and structure.form[name].kind != "generic"
        for link in layer.links
        for name in link.private
    )


# Tables: block -> (rows, *shape), with NaN for a missing value.


def layer_means(stack: StackedEnergy, data: Rows, sweeps: int, *, gibbs: bool) -> tuple[list[Rows], np.ndarray]:
    """The mean of every block of each layer, and how far each row's mean field moved in its last sweep."""
    return _map(_gibbs_means if gibbs else _mean_field_means, (sweeps,), stack, data, samples=gibbs)


def view_variances(stack: StackedEnergy, data: Rows, means: Rows, sweeps: int, *, always_clamp: bool) -> Rows:
    """The expected squared distance of some bottom views from `means`, by `StackedSampler.run`."""
    return _map(_squared_distances, (sweeps, always_clamp), stack, data, means)


def view_draws(key: Array, stack: StackedEnergy, data: Rows, sweeps: int, *, always_clamp: bool) -> Rows:
    """The bottom views, with their missing values drawn by `StackedSampler.run`."""
    return _map(_bottom_draw, (sweeps, always_clamp), stack, data, _row_keys(key, n_rows(data)))


def upper_views(key: Array, stack: StackedEnergy, data: Rows, sweeps: int, first: int = 0) -> Rows:
    """One draw of the views of the level above the bottom one, with NaN where the view below is absent.

    The rows are numbered from `first`, and each one's draw follows from `key` and its number.
    """
    return _map(_upper_draw, (sweeps,), stack, data, _row_keys(key, n_rows(data), first))


@functools.partial(jax.jit, static_argnums=1)
def log_weights(energy: Energy, names: tuple[str, ...], state: State) -> Array:
    """For each row, minus the energy with these blocks summed out, plus the views' log base measures."""
    with jax.default_matmul_precision("highest"):
        bound = bind(energy)

        def one(row: State) -> Array:
            log_base = sum(family.log_base(row[name]).sum() for name, family in bound.visible.items())
            return log_base - summed_out(bound, names, row)

        return jax.vmap(one)(state)


_OneExample = Callable[[Masks, State, Any], Any]
"""`(free, values, extra) -> results`. Each job below makes one, so that its solvers are shared by the rows."""


def _map(
    job: Callable[..., _OneExample],
    settings: tuple,
    stack: StackedEnergy,
    data: Rows,
    extra: Any = None,
    *,
    samples: bool = True,
) -> Any:
    """Run `job(stack, all_or_nothing, *settings)` on every row. Only a job that `samples` is told `all_or_nothing`."""
    # In closed form, a layer's work is mostly linear algebra, which gains little from the compiler's optimisation.
    is_closed_form = not any(posterior_plan(graph_of(layer.energy)).rest for layer in stack.parts)
    is_brief = is_closed_form and job in (_mean_field_means, _upper_draw)
    dense = _most_dense_units(stack)

    def of_chunk(chunk: RowGroup, values: Rows, free: Rows, extra: Any) -> Any:
        run = with_effort(_run, _STATIC_ARGUMENTS, quick=is_brief and is_small(data, 0 if chunk.shared else dense))
        return run(job, chunk.context, settings, stack, values, free, extra)

    # Each layer fills its own views, so the value that stands in for their NaN here is never read as data.
    fill = {name: np.zeros((), np.float32) for name in stack.visible}
    fill |= {name: np.asarray(stack.parts[0].fill[name][...], np.float32) for name in stack.inputs}
    return map_rows(
        of_chunk, _groups(stack, data, samples), stack.visible, data, fill, extra, sharding=row_sharding(stack)
    )


def _most_dense_units(stack: StackedEnergy) -> int:
    """The most units that one layer factorises together."""
    graphs = (graph_of(layer.energy) for layer in stack.parts)
    return max(sum(graph.blocks[name].size for name in posterior_plan(graph).dense) for graph in graphs)


def _groups(stack: StackedEnergy, data: Rows, samples: bool) -> Iterator[RowGroup]:
    """Group the rows by `all_or_nothing`, which is each group's context, and then by their masks."""
    graphs = [graph_of(layer.energy) for layer in stack.parts]
    width = sum(family.size for graph in graphs for family in graph.blocks.values())
    width += sum(family.size for family in stack.inputs.values())
    dense = _most_dense_units(stack)

    missing = {name: missing_units(family, data[name]) for name, family in stack.visible.items()}
    linked = [link.view for layer in stack.parts if layer.level == 0 for link in layer.links]
    others = tuple(name for name in missing if not any(name in view for view in linked))
    views = [*linked, others] if others else linked
    all_or_nothing = is_all_or_nothing(missing, linked or views) & samples
    for flag in (True, False):
        rows = np.flatnonzero(all_or_nothing == flag)
        if len(rows):
            yield from group_rows(
                missing, rows, factorised=views if dense else (), width=width, dense=dense, context=flag
            )


_STATIC_ARGUMENTS = (0, 1, 2)


@functools.partial(jax.jit, static_argnums=_STATIC_ARGUMENTS)
def _run(
    job: Callable[..., _OneExample],
    all_or_nothing: bool,
    settings: tuple,
    stack: StackedEnergy,
    values: State,
    free: Masks,
    extra: Any,
) -> Any:
    with jax.default_matmul_precision("highest"):
        return vmap_masks(job(stack, all_or_nothing, *settings), stack.visible, free, values, extra)


def _mean_field_means(stack: StackedEnergy, _all_or_nothing: bool, sweeps: int) -> _OneExample:
    solver = StackedSolver(stack)

    def one(free: Masks, values: State, _: None) -> tuple[list[State], Array]:
        found = solver.mean_field(values, free, sweeps)
        return found.means, found.change

    return one


def _gibbs_means(stack: StackedEnergy, all_or_nothing: bool, sweeps: int) -> _OneExample:
    sampler = StackedSampler(stack, sweeps, all_or_nothing=all_or_nothing)

    def one(free: Masks, values: State, _: None) -> tuple[list[State], Array]:
        means, _variances = sampler.run(_key_from_values(values), values, free, "all", always_clamp=True)
        return means, jnp.zeros(())

    return one


def _squared_distances(stack: StackedEnergy, all_or_nothing: bool, sweeps: int, always_clamp: bool) -> _OneExample:
    sampler = StackedSampler(stack, sweeps, all_or_nothing=all_or_nothing)

    def one(free: Masks, values: State, centres: State) -> State:
        def add(i: Array, total: State) -> State:
            key = jax.random.fold_in(_key_from_values(values), i)
            states, variances = sampler.run(key, values, free, "bottom", always_clamp=always_clamp)
            means = stack.views_at(0, states)
            return {n: x + (variances[n] + (means[n] - centres[n]) ** 2) / _CHAINS for n, x in total.items()}

        return jax.lax.fori_loop(0, _CHAINS, add, jax.tree.map(jnp.zeros_like, centres))

    return one


def _bottom_draw(stack: StackedEnergy, all_or_nothing: bool, sweeps: int, always_clamp: bool) -> _OneExample:
    sampler = StackedSampler(stack, sweeps, all_or_nothing=all_or_nothing)

    def one(free: Masks, values: State, key: Array) -> State:
        states, _ = sampler.run(jax.random.wrap_key_data(key), values, free, "none", always_clamp=always_clamp)
        return stack.views_at(0, states)

    return one


def _upper_draw(stack: StackedEnergy, all_or_nothing: bool, sweeps: int) -> _OneExample:
    sampler = StackedSampler(stack, sweeps, all_or_nothing=all_or_nothing)

    def one(free: Masks, values: State, key: Array) -> State:
        upper = sampler.up(jax.random.wrap_key_data(key), values, free)[1]
        return {name: jnp.where(upper.free[name].all(), jnp.nan, x) for name, x in upper.values.items()}

    return one


def _key_from_values(values: State) -> Array:
    """A key hashed from a row's bits, so that its result doesn't depend on its batch, nor its noise on other rows'."""
    flat = jnp.concatenate([x.ravel() for x in values.values()]).astype(jnp.float32)
    weights = np.random.default_rng(0).integers(2**32, size=flat.size, dtype=np.uint32) | 1
    bits = jax.lax.bitcast_convert_type(flat, jnp.uint32)
    return jax.random.fold_in(jax.random.key(0), jnp.sum((bits ^ (bits >> 16)) * weights, dtype=jnp.uint32))


def _row_keys(key: Array, n: int, first: int = 0) -> np.ndarray:
    """The key data of `n` rows numbered from `first`. They are made in fixed batches, so a new `n` compiles nothing."""
    return np.concatenate([_batch_of_keys(key, start) for start in range(first, first + n, MAX_CHUNK_ROWS)])[:n]


@quick_jit
def _batch_of_keys(key: Array, first: int) -> Array:
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(MAX_CHUNK_ROWS)))
