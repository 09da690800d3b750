"""Why training can't start, or why it failed: a check of the initial energy, and the diagnosis of a divergence."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import bind
from mvh.energies.flat_jaxpr import run
from mvh.energies.structure import structure
from mvh.energies.terms import Unary, term_calls
from mvh.energies.tracing import trace
from mvh.errors import DivergenceError
from mvh.families import Family, Poisson
from mvh.inference.kernels import sweep
from mvh.inference.normalisability import RAYS, Rows, check_couplings, check_tails
from mvh.inference.precision import precise_if_factorising
from mvh.training.batches import Batch

_SWEEPS = 20
_HUGE = 1e6
"""A standardised value, or a parameter, of this size is a sign of divergence."""

_BOTH_BRANCHES = (
    "Keep logarithms, roots and divisions off 0 with a small constant, and keep both branches of a jnp.where finite."
)


# An infinite normaliser.


def check_start(energy: Energy, data: Mapping[str, Any]) -> None:
    """Raise DivergenceError if an energy evidently has no finite normaliser at its initial parameters.

    Nothing is compiled if its structure shows that the normaliser is finite.

    Args:
        energy: The model.
        data: Name -> (rows, *shape): the training rows, of which only the first few are read.
    """
    if _is_exempt(energy):
        return
    doubtful = _has_doubtful_tails(energy)
    if not doubtful and not _couples_unbounded_blocks(energy):
        return
    state = _probes(energy, data, RAYS)
    try:
        if _couples_unbounded_blocks(energy):
            check_couplings(energy, {name: x[:2] for name, x in state.items()})
        if doubtful:
            check_tails(energy.blocks, functools.partial(_log_mass, energy), state)
    except DivergenceError as error:
        # If some family's field is out of its range, that says more than the infinite sum that follows from it.
        cause = next(_improper_conditionals(energy, state, 0), None)
        raise DivergenceError(f"{type(energy).__name__} can't be trained. {cause.text if cause else error}") from None


def check_normalisable(energy: Energy, step: int, data: Mapping[str, Any] | None = None) -> None:
    """Raise DivergenceError if a trained energy provably has no finite normaliser, although its conditionals all exist.

    Args:
        energy: The trained model.
        step: The number of steps taken, for the message.
        data: The training rows, at whose first two it is checked.
    """
    if _is_exempt(energy) or not _couples_unbounded_blocks(energy):
        return
    try:
        check_couplings(energy, _probes(energy, data or {}, 2))
    except DivergenceError as error:
        raise DivergenceError(f"Training diverged by step {step}. {error}") from None


def _is_exempt(energy: Energy) -> bool:
    """Whether it vouches for its normaliser, or has units such as NoisyReLU that are a sampling rule with no energy."""
    return energy._normalisable or any(not family.has_energy for family in energy.blocks.values())


def _couples_unbounded_blocks(energy: Energy) -> bool:
    graph = structure(energy)
    unbounded = [name for name, family in energy.blocks.items() if not family._is_bounded]
    coupled = any(a in graph.neighbours[b] for a, b in itertools.combinations(unbounded, 2))
    return coupled or any(graph.form[name].kind == "gaussian" for name in unbounded)


def _has_doubtful_tails(energy: Energy) -> bool:
    """Whether some unbounded block may have no distribution given the others, for all that the structure shows.

    A Poisson block has one at any field. A quadratic block has one if its `Unary` term sets a constant curvature.
    """
    graph = structure(energy)
    unbounded = {name: family for name, family in energy.blocks.items() if not family._is_bounded}
    has_quadratic = any(family.quadratic for family in unbounded.values())
    own = [names[0] for term, names in (term_calls(energy) if has_quadratic else ()) if isinstance(term, Unary)]

    def is_plain(name: str, family: Family) -> bool:
        if family.quadratic:
            return name in own and graph.constant_curvature([name])
        return isinstance(family, Poisson) and graph.form[name].kind == "independent"

    return not all(itertools.starmap(is_plain, unbounded.items()))


def _probes(energy: Energy, data: Mapping[str, Any], n: int) -> Rows:
    """`n` states: the first rows of the data, with the other units drawn by NumPy, which compiles nothing."""
    rng = np.random.default_rng(0)
    state = {}
    for name, family in (inputs_of(energy) | energy.blocks).items():
        x = _random_values(rng, family, n)
        if name in data:
            rows = np.asarray(data[name][np.arange(min(n, len(data[name])))])
            rows = rows[np.arange(n) % len(rows)]
            x = np.where(np.isnan(rows), x, rows)
        state[name] = x.astype(jnp.result_type(float))
    return state


def _random_values(rng: np.random.Generator, family: Family, n: int) -> np.ndarray:
    """Moderate values in a family's support: (n, *shape)."""
    shape = (n, *family.unit_shape)
    if family.n_values:
        index = rng.integers(family.n_values, size=shape)
        if family.shape != family.unit_shape:
            return index[..., None] == np.arange(family.n_values)
        return np.take(family._custom_values, index) if family._custom_values else index
    if family.has_fixed_total:
        return rng.multinomial(family._default_total(), np.full(family.size, 1 / family.size), n).reshape(shape)
    low, high = family.bounds
    if family.discrete:
        return low + rng.integers(2, size=shape)
    centre = np.clip(0, low, high)
    return rng.uniform(max(low, centre - 1), min(high, centre + 1), shape)


@jax.jit
def _log_mass(energy: Energy, state: State) -> Array:
    """Each row's unnormalised log probability."""
    with jax.default_matmul_precision("highest"):
        bound = bind(energy)
        return jax.vmap(lambda s: sum(f.log_base(s[name]).sum() for name, f in bound.blocks.items()) - bound(s))(state)


# The diagnosis of a divergence.


class Cause(NamedTuple):
    """What went wrong, as sentences that end with a remedy, and in which block if that is known."""

    text: str
    block: str | None = None


def divergence_error(
    first: int, losses: np.ndarray, model_after: Callable[[int], Any], batch_at: Callable[[int], Batch]
) -> DivergenceError:
    """The error for a chunk of steps whose last loss is huge or not finite, or whose last update is not finite.

    Args:
        first: The number of steps before the chunk.
        losses: Those of the chunk, up to the step that failed.
        model_after: Replays the chunk, and gives the model after so many of its steps.
        batch_at: Gives the batch of a step, counting from the start of training.
    """
    model_after = functools.cache(model_after)
    n = len(losses)
    # A parameter that is not finite stays so, and needn't show in the loss at once.
    spoilt = bisect.bisect(range(n + 1), False, key=lambda i: bool(_non_finite(model_after(i))))
    taken = int(np.clip(spoilt - 1, 0, n - 1))
    step = first + taken + 1
    model = model_after(taken)
    batch = batch_at(step - 1)

    if not spoilt:
        cause = Cause(f"{_named(_non_finite(model))} started with NaN or infinity. Give it finite initial values.")
    elif spoilt <= n and abs(losses[taken]) < _HUGE**2:
        cause = Cause(
            f"The loss is finite, but the gradient is not, in {_named(_non_finite(model_after(spoilt)))}."
            f" {_BOTH_BRANCHES} If the energy has a constrain(), check that too."
        )
    else:
        causes = _causes(model, batch, step) if isinstance(model, Energy) else iter(())
        cause = next(causes, None) or _growth(model, batch, step, losses[taken])
    where = f", in block {cause.block!r}" if cause.block else ""
    return DivergenceError(f"Training diverged at step {step}{where}. {cause.text[0].upper()}{cause.text[1:]}")


def _causes(energy: Energy, batch: Batch, step: int) -> Iterator[Cause]:
    """The faults of an energy whose parameters are finite, with the more specific ones first."""
    state = _probes(energy, batch.values, batch.size)
    overshot = "" if step == 1 else " Earlier steps were sound, so a lower learning rate may be enough."
    yield from (cause._replace(text=cause.text + overshot) for cause in _improper_conditionals(energy, state, step))
    if cause := _non_finite_energy(energy, state):
        yield cause._replace(text=cause.text + overshot)
    if _couples_unbounded_blocks(energy) and not _is_exempt(energy):
        try:
            check_couplings(energy, {name: x[:2] for name, x in state.items()})
        except DivergenceError as error:
            yield Cause(f"{error}{overshot}")
    sizes = {name: np.nan_to_num(x.largest, nan=np.inf) for name, x in _survey(energy, state).items()}
    order = [name for group in structure(energy).groups for name in group]
    # Chains that are large from the first sweep on, and grow no further, show only that the parameters are large.
    runaway = [name for name in order if sizes[name][1] < np.inf and sizes[name][-1] > _HUGE + 1e3 * sizes[name][1]]
    if runaway:
        yield Cause(
            "Its Markov chains run away, so the energy seems to have no finite normaliser. Give each unbounded block a"
            " term that outgrows the rest, such as mvh.Unary's, use Bernoulli hidden units, or bound the couplings"
            f" between unbounded blocks in the energy's constrain().{overshot}",
            min(runaway, key=lambda name: np.sum(sizes[name] < _HUGE)),
        )


def _improper_conditionals(energy: Energy, state: Rows, step: int) -> Iterator[Cause]:
    """The blocks that meet a precision or a field with no distribution, in Gibbs sweeps from these states."""
    for name, found in _survey(energy, state).items():
        family = energy.blocks[name]
        when = " at the initial parameters" if step <= 1 else ""
        if (precisions := found.precision[found.precision <= 0]).size:
            yield Cause(
                f"The precision of {name!r} is {precisions[0] + 0:.3g}{when}, so the energy has no finite normaliser: a"
                " precision must be positive. Give the block a positive quadratic term, such as mvh.Unary's, and learn"
                " a precision through its logarithm.",
                name,
            )
        if (fields := found.field[np.isfinite(found.field)]).size:
            remedy = (
                "Only mvh.Unary, and mvh.Coupling to bounded units, are kept within its field_bounds: keep other terms"
                " in range in the energy's constrain(), and scale the initial weights down if you call mvh.train."
                if family._has_field_bounds
                else f"Declare the range as {type(family).__name__}.field_bounds, and a fit keeps the field inside it."
            )
            yield Cause(
                f"The field of {name!r} is out of range{when}: {type(family).__name__} has no distribution at"
                f" {fields[0]:.3g}, so the energy has no finite normaliser. {remedy}",
                name,
            )


def _non_finite_energy(energy: Energy, state: Rows) -> Cause | None:
    """If the energy of some row is NaN or minus infinity, the operation that made it so, and its parameters."""
    wrong = np.flatnonzero(~(np.asarray(_energies(energy, state)) > -np.inf))
    if not wrong.size:
        return None
    program = trace(energy)
    leaves = jax.tree.leaves_with_path(energy)
    known = {slot: jnp.asarray(state[name][wrong[0]]) for name, slot in program.slots.items()}
    known |= {slot: x for slot, (_, x) in zip(program.leaves, leaves, strict=True)}
    values = run(program.steps, program.constants | known)
    makers = {slot: step for step in program.steps for slot in step.outputs}

    culprit = makers.get(program.output)
    while culprit and (bad := [s for s in culprit.inputs if s in makers and not jnp.isfinite(values[s]).all()]):
        culprit = makers[bad[0]]
    sources = set(culprit.inputs if culprit else ())
    for step in reversed(program.steps):
        if not sources.isdisjoint(step.outputs):
            sources.update(step.inputs)
    paths = {_path(keys) for slot, (keys, _) in zip(program.leaves, leaves, strict=True) if slot in sources}
    parameters = [path for path in _parameters(energy) if path in paths]
    blocks = [name for name, slot in program.slots.items() if slot in sources]
    operands = [*([_named(parameters)] if parameters else []), *(f"the block {name!r}" for name in blocks)]
    origin = f", which comes from {culprit.primitive.name} of {' and '.join(operands)}" if culprit and operands else ""
    return Cause(f"The energy of a training row is {float(values[program.output])}{origin}. {_BOTH_BRANCHES}")


def _growth(model: Any, batch: Batch, step: int, loss: float) -> Cause:
    """The cause where the model is still a distribution: large data at the first step, and later too large a rate."""
    sizes = {name: float(np.abs(x).max()) for name, x in batch.values.items()}
    name = max(sizes, key=lambda name: sizes[name])
    if sizes[name] > _HUGE or (step == 1 and np.isfinite(loss) and sizes[name] > 1e3):
        return Cause(f"The loss is {loss:.3g}, and the data reaches {sizes[name]:.3g}. Standardise the data.", name)
    largest = {path: float(np.abs(x).max(initial=0)) for path, x in _parameters(model).items()}
    path = max(largest, key=lambda path: largest[path], default=None)
    parameter = f", and its largest parameter, {path}, has size {largest[path]:.3g}" if path else ""
    if step == 1:
        return Cause(
            f"The loss is {loss:.3g} before any update{parameter}. Check the initial parameters, the trainer's loss and"
            " any penalty; mvh.testing.check_energy tests the energy."
        )
    return Cause(f"The loss has reached {loss:.3g}{parameter}. Lower the learning rate.")


def _parameters(model: nnx.Module) -> dict[str, np.ndarray]:
    """Each parameter, by its path."""
    return {_path(keys): np.asarray(x) for keys, x in jax.tree.leaves_with_path(nnx.state(model, nnx.Param))}


def _path(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys[:-1], simple=True, separator=".")


def _non_finite(model: nnx.Module) -> list[str]:
    """The paths of the parameters that hold NaN or infinity."""
    return [path for path, x in _parameters(model).items() if not np.isfinite(x).all()]


def _named(paths: list[str]) -> str:
    more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
    return f"the parameter{'s' * (len(paths) > 1)} {', '.join(paths[:4])}{more}"


@jax.jit
def _energies(energy: Energy, state: State) -> Array:
    return jax.vmap(bind(energy))(state)


class _Sweeps(NamedTuple):
    """What one block shows before each of some Gibbs sweeps. Each array is (sweeps,)."""

    largest: Any
    """Its largest absolute value."""
    precision: Any
    """Its least conditional precision, or infinity if it has none in closed form."""
    field: Any
    """A finite field at which its family has no distribution, or minus infinity if there is none."""


def _survey(energy: Energy, state: Rows) -> dict[str, _Sweeps]:
    return jax.device_get(_compiled_survey(energy, state))


@jax.jit
@precise_if_factorising
def _compiled_survey(energy: Energy, start: State) -> dict[str, _Sweeps]:
    bound = bind(energy)

    def observe(name: str, state: State) -> _Sweeps:
        found = _Sweeps(jnp.abs(state[name]).max(), jnp.inf, -jnp.inf)
        if bound.structure.form[name].kind != "independent":
            return found
        natural = jax.vmap(functools.partial(bound.natural, name))(state)
        improper = jnp.isfinite(natural.field) & ~bound.blocks[name]._is_proper(natural)
        if natural.precision is not None:
            return found._replace(precision=jnp.nanmin(natural.precision, where=improper, initial=jnp.inf))
        return found._replace(field=natural.field.max(where=improper, initial=-jnp.inf))

    def step(state: State, key: Array) -> tuple[State, dict[str, _Sweeps]]:
        return sweep(key, bound, state), {name: observe(name, state) for name in bound.blocks}

    return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), _SWEEPS))[1]
