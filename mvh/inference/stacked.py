"""Energies on top of each other, and mean field through them for one example.

Each view's private hidden blocks are a view of the level above. Inference goes up, each energy on its own. Then, for
each view that is wholly missing, what the level above made of its private blocks comes down into the view's field.

The three steps of Kang and Choi (2011, section 3.3) for one example: sample up, run the top, and come down.

A tower's answers for tables whose gaps are NaN. Rows go through in chunks of a fixed size.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.marginals import summed_out
from mvh.families import Gaussian
from mvh.families.base import Natural, extra_of
from mvh.inference.fixed_totals import with_gaps
from mvh.inference.gaussian_mixture import Masks
from mvh.inference.plan import InferencePlan, graph_of, mean_field_holds, posterior_plan
from mvh.inference.posterior import Rows, gaps_of, with_hidden
from mvh.inference.solver import Solver, settle, vmap_masks


class Link(NamedTuple):
    """How one view goes up a level."""

    view: tuple[str, ...]
    """Its visible blocks."""
    private: tuple[str, ...]
    upper: tuple[str, ...]
    """The name of each private block in the level above."""


class StackLayer(nnx.Module):
    """One energy of a tower. A level is one part, or several side by side with different views."""

    def __init__(
        self, energy: Energy, level: int, links: Sequence[Link], fill: Mapping[str, np.ndarray], *, joint: bool
    ) -> None:
        self.energy, self.level, self.links = energy, level, tuple(links)
        self.fill = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(fill[name])) for name in (*energy.visible, *inputs_of(energy))}
        )
        # A part with one view has no opinion of its own on a missing view, so there is nothing to learn.
        self.trust = (nnx.Param if joint else nnx.Variable)(jnp.ones(len(links)))
        """For each link, the weight of the level above; the part's own inference has the rest."""

    def start(self, values: State, free: Masks) -> tuple[State, Masks]:
        """Its blocks of a level's views, with gaps at their training means, and its hidden blocks."""
        views = self.energy.visible
        filled = {n: jnp.where(f.per_element(free[n]), self.fill[n][...], values[n]) for n, f in views.items()}
        return with_hidden(self.energy.hidden, filled, {name: free[name] for name in views})

    def upward(self, state: State, free: Masks) -> tuple[State, dict[str, Array]]:
        """The views of the level above, and their gaps."""
        values, gaps = {}, {}
        for link in self.links:
            for private, upper in zip(link.private, link.upper, strict=True):
                values[upper] = state[private]
                gaps[upper] = jnp.full(self.energy.hidden[private].unit_shape, is_absent(link, free))
        return values, gaps


class StackedEnergy(nnx.Module):
    """Parts, from the bottom up."""

    def __init__(self, parts: Sequence[StackLayer]) -> None:
        self.parts = nnx.List(parts)

    @property
    def visible(self) -> Blocks:
        """The views of the bottom level."""
        return Blocks({name: f for part in self.parts if not part.level for name, f in part.energy.visible.items()})

    @property
    def inputs(self) -> Blocks:
        """The blocks that the bottom level is conditioned on. An upper level may be conditioned on them too."""
        return inputs_of(self.parts[0].energy)

    @property
    def depth(self) -> int:
        """The number of levels."""
        return self.parts[-1].level + 1

    def constrain(self) -> None:
        """Run after each update."""
        for part in self.parts:
            part.energy.constrain()
            part.trust[...] = part.trust[...].clip(0, 1)

    def obstacle(self) -> str | None:
        """Why mean field has no closed form here, if it hasn't."""
        for part in self.parts:
            model = graph_of(part.energy)
            forms = [model.structure.form[name].kind for link in part.links for name in link.view]
            if not mean_field_holds(model, tuple(model.blocks)) or set(forms) - {"independent"}:
                return f"{type(part.energy).__name__}, in layer {part.level + 1}, has none: see mvh.describe(energy)"
        return None


class StackedMeanField(NamedTuple):
    """What mean field made of one example."""

    means: list[State]
    """Every block of each part."""
    naturals: dict[str, Natural]
    """The laws of the bottom views."""
    change: Array


def is_absent(link: Link, free: Masks) -> Array:
    """Whether nothing of the link's view is observed."""
    return jnp.all(jnp.array([free[name].all() for name in link.view]))


def solvers_of(tower: StackedEnergy) -> Callable[[State], list[Solver]]:
    """One example -> a solver for each part, at that example's inputs. Make and use it inside one `jit`."""
    staged = [with_gaps(bind(part.energy)) for part in tower.parts]
    fixed = [None if s.inputs else Solver(s) for s in staged]
    return lambda values: [solver or Solver(s.given(values)) for solver, s in zip(fixed, staged, strict=True)]


class StackedSolver:
    """Make and use it inside one `jit`."""

    def __init__(self, tower: StackedEnergy) -> None:
        self.tower, self.solvers = tower, solvers_of(tower)

    def mean_field(self, values: State, free: Masks, sweeps: int, *, calibrated: bool = False) -> StackedMeanField:
        """Up and down. Unless it is `calibrated`, the variances of exactly inferred Gaussian views are skipped."""
        parts, solvers = self.tower.parts, self.solvers(values)
        levels: list[tuple[State, dict[str, Array]]] = [(values, dict(free))] + [({}, {}) for _ in range(len(parts))]
        means, naturals, masks, changes = [], [], [], []
        for part, solver in zip(parts, solvers, strict=True):
            state, mask = part.start(*levels[part.level])
            views, needs_all = part.energy.visible, calibrated and not part.level
            spread = tuple(name for name, family in views.items() if needs_all or not isinstance(family, Gaussian))
            state, found, variances, change = solver.infer(state, mask, sweeps, spread)
            for name, family in views.items():
                if name not in found:
                    variance = variances[name] + 1e-4 if name in spread else jnp.ones(family.shape)
                    found[name] = family.match(state[name], variance)
            for whole, new in zip(levels[part.level + 1], part.upward(state, mask), strict=True):
                whole.update(new)
            means.append(state)
            naturals.append(found)
            masks.append(mask)
            changes.append(change)

        for i in reversed(range(len(parts))):
            above = {
                n: means[j][n] for j, p in enumerate(parts) if p.level == parts[i].level + 1 for n in p.energy.visible
            }
            means[i], naturals[i] = _top_down_update(
                parts[i], solvers[i].staged, means[i], naturals[i], masks[i], above
            )
        bottom = {n: naturals[i][n] for i, part in enumerate(parts) if not part.level for n in part.energy.visible}
        return StackedMeanField(means, bottom, jnp.max(jnp.array(changes)))


def _top_down_update(
    part: StackLayer, staged: BoundEnergy, state: State, naturals: dict[str, Natural], free: Masks, above: State
) -> tuple[State, dict[str, Natural]]:
    """Move each absent view towards its conditional under the private values from above.

    The shared units keep what the observed views told them. Inferring them again, with the private units clamped,
    would take a guess from above for evidence.
    """
    means, naturals = dict(state), dict(naturals)
    for link, trust in zip(part.links, part.trust[...], strict=True):
        absent = is_absent(link, free)
        told = {private: above[upper] for private, upper in zip(link.private, link.upper, strict=True)}
        for name in link.view:
            if staged.structure.neighbours[name].isdisjoint(told):
                continue
            family, heard = staged.blocks[name], staged.natural(name, state | told)
            naturals[name] = _between(naturals[name], heard, trust * absent)
            means[name] = jnp.where(absent, family.mean(naturals[name]), state[name])
        means |= {name: state[name] + trust * absent * (x - state[name]) for name, x in told.items()}
    return means, naturals


def _between(own: Natural, other: Natural, weight: Array) -> Natural:
    """Interpolate fields; for Gaussian kinds, locations and variances."""
    if own.precision is None or other.precision is None:
        return own._replace(field=own.field + weight * (other.field - own.field))
    if extra_of(own):  # A double ReLU has no one location.
        return jax.tree.map(lambda a, b: a + weight * (b - a), own, other)
    location = (1 - weight) * own.field / own.precision + weight * other.field / other.precision
    variance = (1 - weight) / own.precision + weight / other.precision
    return Natural(location / variance, 1 / variance)


Averaged = Literal["all", "bottom", "none"]
"""The levels whose chains are averaged. The others give their last draw."""


def _plain(staged: BoundEnergy) -> Solver:
    """Plain block Gibbs. Unlike a listing of a block's states, it lets binary units be clamped to their means."""
    return Solver(staged, plan=InferencePlan((), (), None, (), tuple(staged.blocks)))


class StackedSampler:
    """Make and use it inside one `jit`.

    Args:
        tower: the model.
        sweeps: for each chain.
        whole: whether each view is known to be either complete or absent.
    """

    def __init__(self, tower: StackedEnergy, sweeps: int, *, whole: bool) -> None:
        self.tower, self.sweeps, self.whole = tower, sweeps, whole
        self.solvers = solvers_of(tower)

    def up(self, key: Array, values: State, free: Masks) -> list[tuple[State, dict[str, Array]]]:
        """The views of each level and their gaps. A view's private units are drawn if any of it is observed."""
        levels: list[tuple[State, dict[str, Array]]] = [(values, dict(free))]
        levels += [({}, {}) for _ in range(self.tower.depth)]
        for i, (part, solver) in enumerate(zip(self.tower.parts, self.solvers(values), strict=True)):
            if part.links:
                state, mask = part.start(*levels[part.level])
                once = (self.whole or part.level) and _hangs_on_its_view(part, solver.staged)
                solver = _plain(solver.staged) if once else solver
                state = _last_draw(jax.random.fold_in(key, i), solver, state, mask, 1 if once else self.sweeps)
                for whole, new in zip(levels[part.level + 1], part.upward(state, mask), strict=True):
                    whole.update(new)
        return levels

    def run(self, key: Array, values: State, free: Masks, averaged: Averaged, *, trusting: bool) -> tuple[list, State]:
        """Every block of each part, and the variances of the bottom views if those were averaged.

        An absent view's private units are clamped to what the level above found: always if `trusting`, and otherwise
        with the probability of the link's trust.
        """
        up_key, key = jax.random.split(key)
        levels, parts, solvers = self.up(up_key, values, free), self.tower.parts, self.solvers(values)
        states: list[State] = [{} for _ in parts]
        variances: State = {}
        for i, part in reversed(list(enumerate(parts))):
            coin_key, chain_key = jax.random.split(jax.random.fold_in(key, i))
            state, mask = part.start(*levels[part.level])
            mask, above = dict(mask), levels[part.level + 1][0]
            for link, coin, trust in zip(
                part.links, jax.random.uniform(coin_key, (len(part.links),)), part.trust[...], strict=True
            ):
                told = is_absent(link, mask) if trusting else is_absent(link, mask) & (coin < trust)
                for private, upper in zip(link.private, link.upper, strict=True):
                    state[private] = jnp.where(told, above[upper], state[private])
                    mask[private] &= ~told
            solver = solvers[i]
            if any(solver.plan.switch in link.private for link in part.links):
                solver = _plain(solver.staged)
            if averaged == "all" or (averaged == "bottom" and not part.level):
                states[i], spread = solver.averages(chain_key, settle(solver.staged, state, mask), mask, self.sweeps)
                variances |= {name: spread[name] for name in part.energy.visible if not part.level}
            else:
                states[i] = _last_draw(chain_key, solver, state, mask, self.sweeps)
            levels[part.level] = (
                levels[part.level][0] | {n: states[i][n] for n in part.energy.visible},
                levels[part.level][1],
            )
        return states, variances


def _last_draw(key: Array, solver: Solver, state: State, free: Masks, sweeps: int) -> State:
    pattern = solver.pattern(free)
    return jax.lax.fori_loop(
        0,
        1 if solver.exact else sweeps,
        lambda t, state: solver.advance(jax.random.fold_in(key, t), pattern, state, free),
        settle(solver.staged, state, free),
    )


def _hangs_on_its_view(part: StackLayer, staged: BoundEnergy) -> bool:
    """Whether one sweep draws every private block exactly, once its view is complete."""
    structure = staged.structure
    return all(
        structure.neighbours[name] <= set(link.view) and structure.form[name].kind != "generic"
        for link in part.links
        for name in link.private
    )


_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**23, 256
_COMMON_PATTERN = 32
_CHAINS = 16
"""The runs of the three steps behind one variance."""


def means(tower: StackedEnergy, data: Rows, sweeps: int, *, gibbs: bool) -> tuple[list[Rows], np.ndarray]:
    """The mean of each block of each part, and how far each row's mean field moved in its last sweep."""
    return _each_row(_gibbs if gibbs else _mean_field, tower, data, (sweeps,))


def spreads(tower: StackedEnergy, data: Rows, centres: Rows, sweeps: int, *, trusting: bool) -> Rows:
    """The expected squared distance of some views from `centres`, by sampling."""
    return _each_row(_spread, tower, data, (sweeps, trusting), centres)


def draws(key: Array, tower: StackedEnergy, data: Rows, sweeps: int, *, trusting: bool) -> Rows:
    """The views, with their gaps drawn."""
    return _each_row(_draw, tower, data, (sweeps, trusting), _keys(key, data))


def upper_views(key: Array, tower: StackedEnergy, data: Rows, sweeps: int, first: int = 0) -> Rows:
    """One draw of the views of the level above the first, with NaN where the view below is absent.

    The rows are numbered from `first`, and each one's draw follows from its number.
    """
    return _each_row(_upper, tower, data, (sweeps,), _keys(key, data, first))


@functools.partial(jax.jit, static_argnums=1)
def log_weights(energy: Any, names: tuple[str, ...], state: State) -> Array:
    """For each row, minus the energy with these blocks summed out, plus the views' log base measures."""
    with jax.default_matmul_precision("highest"):
        staged = bind(energy)

        def one(row: State) -> Array:
            base = sum(family.log_base(row[name]).sum() for name, family in staged.visible.items())
            return base - summed_out(staged, names, row)

        return jax.vmap(one)(state)


def _mean_field(tower: StackedEnergy, _: bool, sweeps: int) -> Callable:
    solver = StackedSolver(tower)
    return lambda free, values, _: solver.mean_field(values, free, sweeps)[::2]


def _gibbs(tower: StackedEnergy, whole: bool, sweeps: int) -> Callable:
    sampler = StackedSampler(tower, sweeps, whole=whole)
    return lambda free, values, _: (sampler.run(_key_of(values), values, free, "all", trusting=True)[0], jnp.zeros(()))


def _spread(tower: StackedEnergy, whole: bool, sweeps: int, trusting: bool) -> Callable:
    sampler = StackedSampler(tower, sweeps, whole=whole)

    def one(free: State, values: State, centres: State) -> State:
        def add(i: Array, total: State) -> State:
            key = jax.random.fold_in(_key_of(values), i)
            states, variances = sampler.run(key, values, free, "bottom", trusting=trusting)
            found = _bottom(tower, states)
            return {n: x + (variances[n] + (found[n] - centres[n]) ** 2) / _CHAINS for n, x in total.items()}

        return jax.lax.fori_loop(0, _CHAINS, add, jax.tree.map(jnp.zeros_like, centres))

    return one


def _draw(tower: StackedEnergy, whole: bool, sweeps: int, trusting: bool) -> Callable:
    sampler = StackedSampler(tower, sweeps, whole=whole)
    return lambda free, values, key: _bottom(
        tower, sampler.run(jax.random.wrap_key_data(key), values, free, "none", trusting=trusting)[0]
    )


def _upper(tower: StackedEnergy, whole: bool, sweeps: int) -> Callable:
    sampler = StackedSampler(tower, sweeps, whole=whole)

    def one(free: State, values: State, key: Array) -> State:
        views, gaps = sampler.up(jax.random.wrap_key_data(key), values, free)[1]
        return {name: jnp.where(gaps[name].all(), jnp.nan, x) for name, x in views.items()}

    return one


def _bottom(tower: StackedEnergy, states: list[State]) -> State:
    pairs = zip(tower.parts, states, strict=True)
    return {name: state[name] for part, state in pairs if not part.level for name in part.energy.visible}


def _key_of(values: State) -> Array:
    """A key from a row's own bits, so that its result is independent of its batch, and its noise of other rows'."""
    flat = jnp.concatenate([x.ravel() for x in values.values()]).astype(jnp.float32)
    weights = np.random.default_rng(0).integers(2**32, size=flat.size, dtype=np.uint32) | 1
    bits = jax.lax.bitcast_convert_type(flat, jnp.uint32)
    return jax.random.fold_in(jax.random.key(0), jnp.sum((bits ^ (bits >> 16)) * weights, dtype=jnp.uint32))


def _keys(key: Array, data: Rows, first: int = 0) -> np.ndarray:
    n = len(next(iter(data.values())))
    return np.concatenate([_some_keys(key, start) for start in range(first, first + n, _CHUNK_ROWS)])[:n]


@jax.jit
def _some_keys(key: Array, first: int) -> Array:
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(_CHUNK_ROWS)))


def _each_row(
    job: Callable[..., Callable], tower: StackedEnergy, data: Rows, settings: tuple, extra: Any = None
) -> Any:
    """Run `job(tower, whole, *settings)(free, values, extra)` on every row."""
    gaps = {name: gaps_of(family, data[name]) for name, family in tower.visible.items()}
    n, results = len(next(iter(gaps.values()))), None
    fills = {name: np.asarray(tower.parts[0].fill[name][...], np.float32) for name in tower.inputs}
    for whole, shared, rows in _chunks(tower, gaps):
        values = {name: np.nan_to_num(data[name][rows]).astype(np.float32) for name in gaps}
        values |= {name: np.where(np.isnan(x := data[name][rows]), fill, x) for name, fill in fills.items()}
        free = {name: mask[rows[0] if shared else rows] for name, mask in gaps.items()}
        own = jax.tree.map(operator.itemgetter(rows), extra)
        part = _run(job, whole and job is not _mean_field, settings, tower, values, free, own)
        results = results or jax.tree.map(lambda x: np.empty((n, *x.shape[1:]), x.dtype), part)
        for table, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            table[rows] = piece
    return results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    job: Callable, whole: bool, settings: tuple, tower: StackedEnergy, values: State, free: State, extra: Any
) -> Any:
    with jax.default_matmul_precision("highest"):
        return vmap_masks(job(tower, whole, *settings), tower.visible, free, values, extra)


def _chunks(tower: StackedEnergy, gaps: Rows) -> Iterator[tuple[bool, bool, np.ndarray]]:
    """Whether the rows' views are all complete or absent, whether they have the same gaps, and the rows.

    Rows with the same gaps share the factorisations of Gaussian units. A group's last row fills its last chunk.
    """
    energies = [part.energy for part in tower.parts]
    width = sum(family.size for energy in energies for family in energy.blocks.values())
    width += sum(family.size for family in tower.inputs.values())
    dense = max(sum(energy.blocks[name].size for name in posterior_plan(graph_of(energy)).dense) for energy in energies)
    flat = {name: mask.reshape(len(mask), -1) for name, mask in gaps.items()}
    views = [link.view for part in tower.parts if not part.level for link in part.links] or [tuple(flat)]
    whole = np.all([np.ptp(np.hstack([flat[n] for n in view]).view(np.int8), axis=1) == 0 for view in views], axis=0)
    groups = []
    if dense:
        packed = np.packbits(np.hstack(list(flat.values())), axis=1)
        kinds, counts = np.unique(packed, return_inverse=True, return_counts=True, axis=0)[1:]
        common = (counts[kinds] >= _COMMON_PATTERN) | whole
        groups = [(True, np.flatnonzero(kinds == kind), width) for kind in np.unique(kinds[common])]
    else:
        common = np.zeros_like(whole)
    groups += [(False, np.flatnonzero(~common & (whole == flag)), width * (1 + dense)) for flag in (True, False)]
    for shared, rows, elements in groups:
        size = int(np.clip(_CHUNK_ELEMENTS // elements, 1, _CHUNK_ROWS))
        padded = rows[np.minimum(np.arange(len(rows) + -len(rows) % size), len(rows) - 1)]
        yield from ((bool(whole[chunk[0]]), shared, chunk) for chunk in padded.reshape(-1, size))
