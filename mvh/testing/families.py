"""Whether a family's formulas and its sampler are those of one distribution."""

import contextlib
import copy
from typing import Any

import jax
import numpy as np

from mvh.families import Family, NoisyReLU
from mvh.testing.bench import EXTREME, LAW, Bench, outline
from mvh.testing.checklist import Checklist, require
from mvh.testing.draws import sampler


def check_family(family: Family, *, random_state: int = 0) -> None:
    """Check a family against the law that its support and base measure define, by enumeration or quadrature.

    Args:
        family: an instance, such as `mvh.Binomial(3, trials=5)`.
        random_state: seeds the draws. A correct sampler fails for fewer than one seed in a million.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.
    """
    if not isinstance(family, Family):
        raise TypeError(f"Pass an instance of a subclass of mvh.Family, such as mvh.Bernoulli(3); got {family!r}.")
    CHECKS.run(Bench(family, random_state), repr(family))


def value(b: Bench) -> None:
    """A family is immutable, compares by value, and takes its shape and then its options by their own names."""
    family, remedy = b.given, "Store each option as an attribute of the same name, and leave == and hash to mvh.Family."
    for other in copy.deepcopy(family), type(family)(family.unit_shape, **family.options):
        require(other == family and hash(other) == hash(family), "it differs from a copy of itself", remedy)
    wider: Any = copy.copy(family)
    object.__setattr__(wider, "unit_shape", (*family.unit_shape, 2))
    require(wider != family, "it equals a family of another shape, and would reuse its compiled code", remedy)
    with contextlib.suppress(AttributeError):
        wider.unit_shape = family.unit_shape
    require(wider != family, "its shape can be changed", "Leave __setattr__ to mvh.Family.")


def shapes(b: Bench) -> None:
    """Each method can be traced, and takes any leading batch axes."""
    family, key = b.given, jax.random.key(0)
    for batch in (), (2, 3):
        (x, natural), units = outline(family, batch), (*batch, *family.unit_shape)
        calls: dict[str, Any] = {
            "log_base": (family.log_base, [x], units),
            "log_partition": (family.log_partition, [natural], units),
            "log_prob": (family.log_prob, [natural, x], units),
            "mean": (family.mean, [natural], x.shape),
            "variance": (family.variance, [natural], x.shape),
            "sample": (family.sample, [key, natural], x.shape),
            "distribution": (
                lambda natural: family.distribution(natural).sample(key).astype(float),
                [natural],
                x.shape,
            ),
        }
        for name, (method, arguments, shape) in calls.items():
            found = jax.eval_shape(method, *arguments)
            words = f"for a field of shape {x.shape}, {name} gives {found.dtype} of shape {found.shape}"
            require((found.shape, found.dtype) == (shape, x.dtype), words, f"Give {x.dtype} of shape {shape}.")


def normalisation(b: Bench) -> None:
    """`log_partition` is the log of the weights' sum or integral, and is not finite where there is none."""
    laws, found = b.laws, b.laws.total(b.found["log_partition"])
    fields = laws.by_unit(laws.natural.field)[..., 0]
    remedy = "Chains start there. Shift the field by putting a term in log_base, as -x for an exponential."
    require(not laws.infinite[fields == 0].any(), "a field of 0 gives no distribution", remedy)
    remedy = f"Give the log of the sum or integral of {LAW} over the support, which n_values, values and bounds set."
    truth = laws.log_partition[..., None]
    b.compare("log_partition", found[..., None], truth, 2e-3 + 1e-5 * np.abs(truth), remedy)
    unnoticed = fields[laws.infinite & np.isfinite(found)]
    remedy = "Give NaN or infinity there, so that a diverging fit is noticed."
    require(not unnoticed.size, f"log_partition is finite at the fields {unnoticed[:3]}, which give no law", remedy)


def density(b: Bench) -> None:
    """`log_prob` is the log of the normalised weight."""
    found, truth = b.laws.total(b.found["log_prob"])[..., None], b.points[1][..., None]
    b.compare("log_prob", found, truth, _rounding(b), f"Give the log of {LAW}, less log_partition; or inherit it.")


def moments(b: Bench) -> None:
    """`mean` and `variance` are the law's, and the mean is the gradient of `log_partition`."""
    laws, found = b.laws, {name: b.laws.by_unit(b.found[name]) for name in ("mean", "variance", "slope")}
    tolerance = 5e-3 * np.sqrt(laws.variance) + 1e-5 * np.abs(laws.mean) + 1e-7
    remedy = "Training follows it. Keep both branches of a jnp.where finite and smooth, and use no stop_gradient."
    b.compare("the gradient of log_partition", found["slope"], laws.mean, tolerance, remedy)
    if not isinstance(b.family, NoisyReLU):  # Its moments are those of its sampling rule.
        remedy = "Mend it, or leave it out: it is then derived from log_partition."
        b.compare("the mean", found["mean"], laws.mean, tolerance, remedy)
        b.compare("the variance", found["variance"], laws.variance, 0.02 * laws.variance + 1e-7, remedy)


def distribution(b: Bench) -> None:
    """`distribution` is the same law, as a NumPyro distribution."""
    laws, found, remedy = b.laws, b.found["numpyro"], "Mend it, or leave it out: it is then derived."
    for name in "mean", "variance":
        own = laws.by_unit(b.found[name])
        b.compare(f"its {name}", laws.by_unit(found[name]), own, 0.02 * np.abs(own) + 1e-5, remedy)
    if not isinstance(b.family, NoisyReLU):
        log_prob = np.reshape(found["log_prob"], (*b.points[1].shape, 1))
        b.compare("its log_prob", log_prob, b.points[1][..., None], _rounding(b), remedy)


def match(b: Bench) -> None:
    """`match` gives finite parameters that have the mean asked for."""
    found, mean = (b.laws.by_unit(b.found[name]) for name in ("matched", "mean"))
    remedy = "Invert the mean, keeping it off the edge of its range; or leave match out, and it is derived."
    b.compare("the mean after match", found, mean, 0.05 * np.sqrt(b.laws.variance) + 1e-3 * (1 + np.abs(mean)), remedy)
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(b.found["constant"]))
    require(finite, "match is not finite for a constant column", remedy)


def tails(b: Bench) -> None:
    """Every result stays finite at large fields, wherever there is a law."""
    laws = b.laws_at(EXTREME)
    proper = ~laws.infinite & (laws.resolved | b.family._bounded | b.family.quadratic)
    found = b.results(laws.natural, proper)
    results = {name: laws.by_unit(found[name]) for name in ("mean", "variance", "slope", "draws")}
    for name, x in ({"log_partition": laws.total(found["log_partition"])[..., None]} | results).items():
        wrong = proper & ~np.isfinite(x).reshape(-1, *x.shape[-3:]).all(axis=(0, -1))
        fields = np.unique(laws.by_unit(laws.natural.field)[wrong])
        what = {"slope": "the gradient of log_partition", "draws": "sample"}.get(name, name)
        remedy = "Work with logarithms: jax.nn.softplus, jax.nn.logsumexp, jnp.log1p and jnp.expm1."
        require(not wrong.any(), f"{what} is not finite at the fields {fields[:3]}", remedy)


def _rounding(b: Bench) -> np.ndarray:
    """What float32 may lose of a log density that is the small difference of large terms."""
    terms = np.abs(b.laws.by_unit(b.points[0]) * b.laws.by_unit(b.laws.natural.field)).sum(axis=-1)
    return 3e-3 + 2e-5 * (terms + np.abs(b.laws.log_partition))[..., None]


CHECKS = Checklist(value, shapes, normalisation, density, moments, sampler, distribution, match, tails)
