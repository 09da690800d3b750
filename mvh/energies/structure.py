"""The structure of an energy: what its formula proves about each conditional, for any values of its parameters.

`structure` gives it to the engine, and `describe` shows it to the model's author.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from mvh.energies.analysis import Terms, as_quadratic, degree_bounds, first_cross_term, without_kinks
from mvh.energies.base import Energy, inputs_of
from mvh.energies.flat_jaxpr import FlatJaxpr, Step
from mvh.energies.tracing import trace
from mvh.families import Bernoulli, Categorical, Gaussian
from mvh.families.base import Family


class Form(NamedTuple):
    """The form of a block's conditional distribution given all the other blocks.

    Attributes:
        kind: "independent" if each unit follows the block's family, "gaussian" for a Gaussian with full covariance,
            and "generic" if there is no closed form.
        reason: why the form is no simpler, as a clause. It is empty for "independent".
        remedy: for "generic", a change to the energy that would give it a closed form, as an imperative clause.
    """

    kind: Literal["independent", "gaussian", "generic"]
    reason: str = ""
    remedy: str = ""


@dataclasses.dataclass(frozen=True)
class Structure:
    """The form of each block's conditional, the interaction graph, and the order of updates.

    It is conservative: it may report a dependence that isn't there, but never misses one. Inputs are no part of the
    graph. Like parameters, they are constants in every conditional.

    Attributes:
        names: the blocks, visible and then hidden.
        forms: the form of each, in that order.
        terms: the monomials that bound the energy, with an exponent for each of `names`.
        hidden: the names of the hidden blocks.
        driven: each input's name, with the monomials whose coefficient depends on it.
        pairs: (spike, slab) names of a Bernoulli and a Gaussian hidden block in which unit i of one interacts with no
            unit of the other but unit i.
        workspace: how many numbers one example needs where a term is evaluated at every class of a one-hot unit.
    """

    names: tuple[str, ...]
    forms: tuple[Form, ...]
    terms: Terms
    hidden: frozenset[str]
    driven: tuple[tuple[str, Terms], ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()
    workspace: int = 0

    @functools.cached_property
    def form(self) -> Mapping[str, Form]:
        """Block -> the form of its conditional."""
        return MappingProxyType(dict(zip(self.names, self.forms, strict=True)))

    @functools.cached_property
    def neighbours(self) -> Mapping[str, frozenset[str]]:
        """Block -> the blocks that its conditional depends on: its Markov blanket."""
        cliques = [{name for name, exponent in zip(self.names, term, strict=True) if exponent} for term in self.terms]
        near = {name: frozenset[str]().union(*(c for c in cliques if name in c)) - {name} for name in self.names}
        return MappingProxyType(near)

    @functools.cached_property
    def reads(self) -> Mapping[str, tuple[str, ...]]:
        """Block -> the inputs that its conditional depends on."""
        found = {
            name: tuple(source for source, terms in self.driven if any(term[i] for term in terms))
            for i, name in enumerate(self.names)
        }
        return MappingProxyType(found)

    @functools.cached_property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The order of updates: groups of hidden blocks, then of visible ones. Blocks in a group don't interact."""
        hidden = [name for name in self.names if name in self.hidden]
        return self._colour(hidden) + self._colour(name for name in self.names if name not in self.hidden)

    def degree(self, names: Iterable[str]) -> float:
        """The energy's joint polynomial degree in these blocks; infinite if it isn't a polynomial in them."""
        positions = self._positions(names)
        return max(sum(term[i] for i in positions) for term in self.terms)

    def constant_curvature(self, names: Iterable[str], *, given_inputs: bool = False) -> bool:
        """Whether the energy is at most quadratic in these blocks, with a Hessian that depends on no block.

        Args:
            names: the blocks.
            given_inputs: whether the Hessian may depend on the inputs. If not, it is the same in every row.
        """
        positions = self._positions(names)
        if not given_inputs and self.inputs_set_curvature(self.names[i] for i in positions):
            return False
        # A monomial of degree 2 or more in these blocks must have degree 2 in all the blocks together.
        return all(sum(term) == 2 for term in self.terms if sum(term[i] for i in positions) >= 2)

    def inputs_set_curvature(self, names: Iterable[str]) -> bool:
        """Whether the Hessian in these blocks depends on the inputs."""
        positions = self._positions(names)
        return any(sum(term[i] for i in positions) >= 2 for _, terms in self.driven for term in terms)

    def quadratic_given(self, names: Iterable[str], unit: str) -> tuple[list[str], frozenset[tuple[str, str]]]:
        """Find blocks in which the energy is quadratic, with a Hessian that only one block, `unit`, may set.

        Args:
            names: the candidates. Of those that can't be had together, the later ones are dropped.
            unit: a block in which the energy is linear. No further block may set its coupling to the others.

        Returns:
            The blocks; and the pairs of them, in both orders, whose coupling depends on `unit`. A block's own
            precision is the pair of it with itself.
        """
        kept = list(names)
        positions = self._positions(kept)
        gate = self.names.index(unit)
        pairs = set()
        obstacles: set[int] = set()
        for term in self.terms:
            degree = sum(term[i] for i in positions)
            if degree > 2 or (degree + term[gate] >= 2 and sum(term) > degree + term[gate]):
                obstacles.update(i for i in positions if term[i])
            elif degree == 2 and term[gate]:
                first, second = (self.names[i] for i in positions for _ in range(int(term[i])))
                pairs |= {(first, second), (second, first)}
        if obstacles:
            kept.remove(self.names[max(obstacles)])
            return self.quadratic_given(kept, unit)
        return kept, frozenset(pairs)

    def _positions(self, names: Iterable[str]) -> set[int]:
        """The index in each monomial of these blocks, or of this one."""
        return {self.names.index(name) for name in ([names] if isinstance(names, str) else names)}

    def _colour(self, names: Iterable[str]) -> tuple[tuple[str, ...], ...]:
        """Partition blocks into groups with no neighbours inside a group, by greedy graph colouring."""
        groups: list[list[str]] = []
        for name in names:
            group = next((group for group in groups if self.neighbours[name].isdisjoint(group)), None)
            if group is None:
                groups.append([name])
            else:
                group.append(name)
        return tuple(map(tuple, groups))


def structure(energy: Energy) -> Structure:
    """Derive an energy's structure from its jaxpr.

    Args:
        energy: the model. Only the shapes of its arrays are read, so they may be tracers.

    Returns:
        The structure, which is cached.
    """
    return analyse(trace(energy))


@functools.lru_cache(maxsize=256)
def analyse(program: FlatJaxpr) -> Structure:
    """The structure of a traced energy."""
    blocks = program.visible | program.hidden
    n_blocks = len(blocks)
    # A rewritten program has terms that cancel, which the analysis can't see. It is a linear combination of the written
    # program at each class, so whatever is proved of that holds for it, with a degree of 1 in the one-hot unit.
    linear = {i for i, name in enumerate(blocks) if name in program.linearised}
    workspace = program.workspace
    program = program.written or program
    terms, nonpolynomial = _degree_bound(program)
    terms = frozenset(tuple(min(e, 1) if i in linear else e for i, e in enumerate(term)) for term in terms)
    forms = [
        _nonpolynomial_form(nonpolynomial[name], family, name in program.visible)
        if name in nonpolynomial and i not in linear
        else _polynomial_form(program, name, family, max(term[i] for term in terms))
        for i, (name, family) in enumerate(blocks.items())
    ]
    smooth = without_kinks(program)
    if smooth is not None:
        piecewise = [i for i, family in enumerate(blocks.values()) if family.is_piecewise_quadratic]
        for i in piecewise:
            forms[i] = analyse(smooth).forms[i]
        terms = as_quadratic(terms, [i for i in piecewise if forms[i].kind == "independent"], n_blocks)
    driven = tuple(
        (name, frozenset(term[:n_blocks] for term in terms if term[i]))
        for i, name in enumerate(program.inputs, n_blocks)
    )
    derived = Structure(
        names=tuple(blocks),
        forms=tuple(forms),
        terms=frozenset(term[:n_blocks] for term in terms),
        hidden=frozenset(program.hidden),
        driven=driven,
        workspace=workspace,
    )
    return dataclasses.replace(derived, pairs=_spike_slab_pairs(program, derived))


def _degree_bound(program: FlatJaxpr) -> tuple[Terms, dict[str, Step]]:
    """Bound the energy's degrees.

    Returns:
        The monomials, with an exponent for each block and then for each input. Also, for each block in which the
        energy is not a polynomial, the first operation that is not one.
    """
    blocks = program.visible | program.hidden
    bounds = degree_bounds(program)
    nonpolynomial: dict[str, Step] = {}
    for step in program.steps:
        for name, exponents in zip(blocks, zip(*bounds.get(step.outputs[0], ()), strict=True), strict=False):
            if math.inf in exponents:
                nonpolynomial.setdefault(name, step)
    constant = frozenset({(0,) * (len(blocks) + len(program.inputs))})
    return bounds.get(program.output, constant), nonpolynomial


def _spike_slab_pairs(program: FlatJaxpr, derived: Structure) -> tuple[tuple[str, str], ...]:
    """The Bernoulli and Gaussian hidden blocks that interact only unit by unit. A block joins at most one pair."""
    closed = {name: family for name, family in program.hidden.items() if derived.form[name].kind == "independent"}
    pairs: dict[str, str] = {}
    for (spike, first), (slab, second) in itertools.permutations(closed.items(), 2):
        suitable = isinstance(first, Bernoulli) and isinstance(second, Gaussian) and first.shape == second.shape
        unpaired = spike not in pairs and slab not in pairs.values()
        if suitable and unpaired and slab in derived.neighbours[spike] and not first_cross_term(program, spike, slab):
            pairs[spike] = slab
    return tuple(pairs.items())


def _polynomial_form(program: FlatJaxpr, name: str, family: Family, degree: float) -> Form:
    """The form of a block in which the energy is a polynomial of at most this degree."""
    if degree <= 1:
        return Form("independent")
    step = first_cross_term(program, name) if degree == 2 else None
    if step is not None:
        reason = f"its elements multiply each other in {_operation_name(step)}"
        if isinstance(family, Gaussian):
            return Form("gaussian", reason)
        return Form("generic", reason, _SELECT if isinstance(family, Categorical) else _UNCOUPLE)
    if degree == 2 and (family.quadratic or family._binary_midpoint is not None):  # On two values, x^2 is linear.
        return Form("independent")
    if isinstance(family, Categorical):
        remedy = _SELECT
    elif family.quadratic:
        remedy = "keep the energy at most quadratic in it; a hidden block that gates its square can give heavier tails"
    else:
        remedy = "keep the energy linear in it, or give it a family with a quadratic term, such as mvh.Gaussian"
    return Form("generic", f"the energy has degree {degree} in it", remedy)


_SELECT = (
    "compute a value for each class from the parameters, and let each unit select its own, as in k @ f(table) for"
    " f(k @ table)"
)
_UNCOUPLE = (
    "drop the products of its own units (of |x - h @ w|^2, keep only |x|^2 and the cross term), or let them interact"
    " through another hidden block"
)


def _nonpolynomial_form(step: Step, family: Family, is_view: bool) -> Form:
    """The form of a block whose first operation that is no polynomial is this one."""
    operation = step.primitive.name
    if isinstance(family, Categorical):
        remedy = _SELECT
    elif operation in ("abs", "max", "min") and family.quadratic and not family.is_piecewise_quadratic:
        remedy = "declare it as mvh.DoubleReLU, whose units may have a kink at zero, or as mvh.TruncatedGaussian"
    elif operation == "pow":
        remedy = "write the exponent as a Python integer, of at most 2"
    elif operation in ("scan", "while", "cond"):
        remedy = "use a Python loop, jax.vmap or jnp.where, which the analysis can see into"
    elif is_view:
        remedy = "transform the data beforehand or, if it is never predicted, move it to self.inputs"
    elif family.n_values == 2:
        remedy = "apply the function to the parameters alone, as in h * f(w) + (1 - h) * f(0) for f(h * w)"
    else:
        remedy = "apply the function to the parameters or to an input, and multiply the block by the result"
    return Form("generic", f"it passes through {_operation_name(step)}", remedy)


def _operation_name(step: Step) -> str:
    """An operation's name, as it is shown to the model's author."""
    name = step.primitive.name
    if name.startswith(("custom_jvp", "custom_vjp")):
        function = step.params["call_jaxpr"]
        return f"{getattr(function, 'jaxpr', function).debug_info.func_name} (a custom derivative)"
    return f"a comparison ({name})" if name in ("lt", "le", "gt", "ge", "eq", "ne") else name


class Table(str):
    """Text that is shown without quotes or escapes at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def describe(energy: Energy) -> str:
    """Show what mvh derives from an energy.

    Args:
        energy: the model.

    Returns:
        A table of each block's conditional, neighbours and update group. Notes below it say why a block has no
        simpler conditional, and suggest a remedy where it has no closed form.

    Examples:
        >>> import mvh
        >>> class Tiny(mvh.Energy):
        ...     def __init__(self):
        ...         self.visible = {"x": mvh.Bernoulli(2)}
        ...         self.hidden = {"h": mvh.Bernoulli(1)}
        ...
        ...     def energy(self, s):
        ...         return -s["x"].sum() * s["h"].sum()
        >>> mvh.describe(Tiny())
        block  role     units         conditional            neighbours  group
        x      visible  Bernoulli(2)  independent Bernoulli  h           2
        h      hidden   Bernoulli(1)  independent Bernoulli  x           1
    """
    derived = structure(energy)
    group = {name: str(number) for number, names in enumerate(derived.groups, 1) for name in names}
    rows = [("block", "role", "units", "conditional", "neighbours", "group")]
    notes = []
    for name, family in inputs_of(energy).items():
        readers = ", ".join(other for other in derived.names if name in derived.reads[other]) or "-"
        rows.append((name, "input", repr(family), "always given", readers, "-"))
    for name, family in energy.blocks.items():
        form = derived.form[name]
        role = "hidden" if name in energy.hidden else "visible"
        near = [*derived.reads[name], *(other for other in derived.names if other in derived.neighbours[name])]
        rows.append(
            (name, role, repr(family), _describe_conditional(family, form), ", ".join(near) or "-", group[name])
        )
        if form.reason:
            notes.append(f"{name}: {form.reason}.")
        if form.remedy:
            notes.append(f"{name}: for a closed form, {form.remedy}.")
        if not family.has_energy:
            notes.append(
                f"{name}: {type(family).__name__} is a sampling heuristic that approximates {family._approximates}"
                + ("; the generic kernel samples the latter." if form.kind == "generic" else ".")
            )
    notes += [f"{a}, {b}: they meet unit by unit, so {a} is drawn with {b} summed out." for a, b in derived.pairs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return Table("\n".join([*lines, "", *notes] if notes else lines))


def _describe_conditional(family: Family, form: Form) -> str:
    """The table's entry for a block: its conditional distribution, or else the kernel that samples it."""
    if form.kind == "independent":
        return "Multinomial given its total" if family.has_fixed_total else f"independent {type(family).__name__}"
    if form.kind == "gaussian":
        return "full-covariance Gaussian"
    if family.has_fixed_total:
        return "no closed form: Metropolis exchanges of tokens"
    if not family.discrete:
        return "no closed form: Metropolis-adjusted Langevin"
    return f"no closed form: site-by-site {'Metropolis' if family.n_values is None else 'Gibbs'}"
