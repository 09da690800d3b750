"""What an energy's formula proves about its conditionals, whatever the values of its parameters.

A readable account of what was derived from an energy.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from mvh.energies import analysis as degrees
from mvh.energies.analysis import as_quadratic, straightened, tangling_step
from mvh.energies.base import Energy, inputs_of
from mvh.energies.tracing import FlatJaxpr, Step, trace
from mvh.families import Bernoulli, Gaussian, NoisyReLU
from mvh.families.base import Family


class Form(NamedTuple):
    """A block's conditional given all the others, and why it is no simpler."""

    kind: Literal["independent", "gaussian", "generic"]
    """The family's own law for each unit; a Gaussian with full covariance; or no closed form."""
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Structure:
    """Each block's form, the interaction graph and the update order. It errs only towards more dependence.

    Inputs are no part of the graph: like parameters, they are constants in every conditional.
    """

    names: tuple[str, ...]
    forms: tuple[Form, ...]
    terms: degrees.Terms
    hidden: frozenset[str]
    driven: tuple[tuple[str, degrees.Terms], ...] = ()
    """Each input, and those of the terms whose coefficient depends on it."""
    pairs: tuple[tuple[str, str], ...] = ()
    """Spikes and their slabs: a binary and a Gaussian hidden block whose units meet only their opposite numbers."""

    @functools.cached_property
    def form(self) -> Mapping[str, Form]:
        """Block -> the form of its conditional."""
        return MappingProxyType(dict(zip(self.names, self.forms, strict=True)))

    @functools.cached_property
    def neighbours(self) -> Mapping[str, frozenset[str]]:
        """Block -> the blocks that its conditional depends on."""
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
        """The update order: groups of hidden blocks, then of visible ones. A group's members don't interact."""
        hidden = [name for name in self.names if name in self.hidden]
        return self._colour(hidden) + self._colour(name for name in self.names if name not in self.hidden)

    def degree(self, names: Iterable[str]) -> float:
        """The energy's joint polynomial degree in these blocks; infinite if it isn't a polynomial in them."""
        positions = self._positions(names)
        return max(sum(term[i] for i in positions) for term in self.terms)

    def constant_curvature(self, names: Iterable[str], *, given_inputs: bool = False) -> bool:
        """Whether the energy is at most quadratic in these blocks, with a Hessian that depends on no other block.

        Unless `given_inputs`, it must not depend on the inputs either, and so is the same in every row.
        """
        positions = self._positions(names)
        driven = () if given_inputs else (term for _, terms in self.driven for term in terms)
        if any(sum(term[i] for i in positions) >= 2 for term in driven):
            return False
        return all((own := sum(term[i] for i in positions)) < 2 or own == sum(term) == 2 for term in self.terms)

    def _positions(self, names: Iterable[str]) -> set[int]:
        return {self.names.index(name) for name in ([names] if isinstance(names, str) else names)}

    def _colour(self, names: Iterable[str]) -> tuple[tuple[str, ...], ...]:
        groups: list[list[str]] = []
        for name in names:
            group = next((group for group in groups if self.neighbours[name].isdisjoint(group)), None)
            if group is None:
                groups.append([name])
            else:
                group.append(name)
        return tuple(map(tuple, groups))


def structure(energy: Energy) -> Structure:
    """The energy's structure. It is cached, and may be asked for while tracing."""
    return analyse(trace(energy))


@functools.lru_cache(maxsize=256)
def analyse(program: FlatJaxpr) -> Structure:
    """The structure of a traced energy."""
    blocks = program.visible | program.hidden
    every = (*blocks, *program.inputs)
    constant = frozenset({(0,) * len(every)})
    bounds: dict[int, degrees.Terms] = {}
    for name, slot in program.slots.items():
        degree = 1 if name in blocks else math.inf  # All that matters of an input is which terms it enters.
        bounds[slot] = frozenset({tuple(degree if other == name else 0 for other in every)})
    obstacles: dict[str, Step] = {}
    for step in program.steps:
        if any(slot in bounds for slot in step.inputs):
            bound = degrees.propagate(step, [bounds.get(slot, constant) for slot in step.inputs])
            bounds.update(dict.fromkeys(step.outputs, bound))
            for name, exponents in zip(blocks, zip(*bound, strict=True), strict=False):
                if math.inf in exponents:
                    obstacles.setdefault(name, step)
    terms = bounds.get(program.output, constant)
    forms = tuple(
        Form("generic", f"it passes through {_title(obstacles[name])}")
        if name in obstacles
        else _polynomial_form(program, name, family, max(term[i] for term in terms))
        for i, (name, family) in enumerate(blocks.items())
    )
    n = len(blocks)
    if straight := straightened(program):
        kinked = {
            i: analyse(straight).forms[i] for i, family in enumerate(blocks.values()) if family._is_piecewise_quadratic
        }
        forms = tuple(kinked.get(i, form) for i, form in enumerate(forms))
        terms = as_quadratic(terms, [i for i, form in kinked.items() if form.kind == "independent"], n)
    driven = tuple((name, frozenset(t[:n] for t in terms if t[i])) for i, name in enumerate(program.inputs, n))
    found = Structure(tuple(blocks), forms, frozenset(t[:n] for t in terms), frozenset(program.hidden), driven)
    return dataclasses.replace(found, pairs=_pairs(program, found))


def _pairs(program: FlatJaxpr, found: Structure) -> tuple[tuple[str, str], ...]:
    closed = {name: family for name, family in program.hidden.items() if found.form[name].kind == "independent"}
    pairs: dict[str, str] = {}
    for (spike, first), (slab, second) in itertools.permutations(closed.items(), 2):
        kinds = isinstance(first, Bernoulli) and isinstance(second, Gaussian) and first.shape == second.shape
        single = spike not in pairs and slab not in pairs.values()
        if kinds and single and slab in found.neighbours[spike] and not tangling_step(program, spike, slab):
            pairs[spike] = slab
    return tuple(pairs.items())


def _polynomial_form(program: FlatJaxpr, name: str, family: Family, degree: float) -> Form:
    if degree <= 1:
        return Form("independent")
    if degree == 2 and (step := tangling_step(program, name)):
        kind: Literal["gaussian", "generic"] = "gaussian" if isinstance(family, Gaussian) else "generic"
        return Form(kind, f"its elements multiply each other in {_title(step)}")
    if degree == 2 and (family.quadratic or family._midpoint is not None):  # On two values, x^2 is linear.
        return Form("independent")
    return Form("generic", f"the energy has degree {degree} in it")


def _title(step: Step) -> str:
    name = step.primitive.name
    if name.startswith(("custom_jvp", "custom_vjp")):
        function = step.params["call_jaxpr"]
        return f"{getattr(function, 'jaxpr', function).debug_info.func_name} (a custom derivative)"
    return f"a comparison ({name})" if name in ("lt", "le", "gt", "ge", "eq", "ne") else name


class Table(str):
    """Text that shows as itself at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def describe(energy: Energy) -> str:
    """A table of each block's derived conditional, neighbours and update group, with notes on the awkward ones."""
    derived = structure(energy)
    group = {name: str(number) for number, names in enumerate(derived.groups, 1) for name in names}
    rows, notes = [("block", "role", "units", "conditional", "neighbours", "group")], []
    for name, family in inputs_of(energy).items():
        readers = ", ".join(other for other in derived.names if name in derived.reads[other]) or "-"
        rows.append((name, "input", repr(family), "always given", readers, "-"))
    for name, family in energy.blocks.items():
        form, role = derived.form[name], "hidden" if name in energy.hidden else "visible"
        near = [*derived.reads[name], *(other for other in derived.names if other in derived.neighbours[name])]
        rows.append((name, role, repr(family), _conditional(family, form), ", ".join(near) or "-", group[name]))
        if form.reason:
            notes.append(f"{name}: {form.reason}.")
        if isinstance(family, NoisyReLU):
            notes.append(
                f"{name}: NoisyReLU is a sampling heuristic that approximates TruncatedGaussian"
                + ("; the generic kernel samples the latter." if form.kind == "generic" else ".")
            )
    notes += [f"{a}, {b}: they meet unit by unit, so {a} is drawn with {b} summed out." for a, b in derived.pairs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return Table("\n".join([*lines, "", *notes] if notes else lines))


def _conditional(family: Family, form: Form) -> str:
    if form.kind == "independent":
        return "Multinomial given its total" if family._has_fixed_total else f"independent {type(family).__name__}"
    if form.kind == "gaussian":
        return "full-covariance Gaussian"
    if family._has_fixed_total:
        return "no closed form: Metropolis exchanges of tokens"
    if not family.discrete:
        return "no closed form: Metropolis-adjusted Langevin"
    return f"no closed form: site-by-site {'Metropolis' if family.n_values is None else 'Gibbs'}"
