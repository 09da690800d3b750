"""By default a GPU multiplies matrices with 10 bits of mantissa and a TPU with 7. Likelihoods must ask for all."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mvh
from mvh.estimators.held_out import likelihood_per_entry
from mvh.inference.evidence import log_evidence
from mvh.inference.posterior import exact_log_likelihood

KEY = jax.random.key(0)
ROWS = {"x": np.float32([[0, 1, 1], [1, 0, 1]])}


class Filtered(mvh.Energy):
    """No other test has this class, so each of its programs is lowered here."""

    def __init__(self, family):
        self.visible, self.hidden = {"x": family(3)}, {"h": family(2)}
        self.filter = nnx.Conv(1, 1, 2, padding="VALID", kernel_init=nnx.initializers.constant(0.2), rngs=nnx.Rngs(0))

    def energy(self, s):
        return jnp.sum(s["x"] ** 2) + jnp.sum(s["h"] ** 2) - self.filter(s["x"][:, None])[:, 0] @ s["h"]


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize(
    ("family", "call"),
    [
        pytest.param(mvh.Bernoulli, lambda e: mvh.free_energy(e, ROWS), id="free energy"),
        pytest.param(mvh.Bernoulli, lambda e: mvh.log_partition(KEY, e, method="exact"), id="exact"),
        pytest.param(mvh.Bernoulli, lambda e: mvh.log_partition(KEY, e, method="ais", steps=2, chains=2), id="AIS"),
        pytest.param(mvh.Bernoulli, lambda e: log_evidence(KEY, e, ROWS, {"x": [True, False, True]}), id="evidence"),
        pytest.param(mvh.Bernoulli, lambda e: likelihood_per_entry(e, ROWS), id="held out"),
        pytest.param(mvh.Gaussian, lambda e: exact_log_likelihood(e, ROWS, {"x": np.zeros(3)}), id="Gaussian"),
    ],
)
def test_every_product_and_convolution_asks_for_the_highest_precision(family, call, tmp_path):
    energy, before = Filtered(family), jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        call(energy)
    finally:
        jax.config.update("jax_dump_ir_to", before)
    text = "".join(file.read_text() for file in tmp_path.glob("*.mlir"))
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert any("convolution" in line for line in products)
    assert [line for line in products if line.count("HIGHEST") != 2] == []
