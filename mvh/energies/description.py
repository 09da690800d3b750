"""A readable account of what was derived from an energy."""

from mvh.energies.base import Energy, inputs_of
from mvh.energies.structure import Form, structure
from mvh.families import NoisyReLU
from mvh.families.base import Family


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
        return "Multinomial given its total" if family._conserved else f"independent {type(family).__name__}"
    if form.kind == "gaussian":
        return "full-covariance Gaussian"
    if family._conserved:
        return "no closed form: Metropolis exchanges of tokens"
    if not family.discrete:
        return "no closed form: Metropolis-adjusted Langevin"
    return f"no closed form: site-by-site {'Metropolis' if family.n_values is None else 'Gibbs'}"
