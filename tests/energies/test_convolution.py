import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mvh.zoo.convolutional_harmonium import by_patches

pairs = st.tuples(st.integers(1, 6), st.integers(1, 6))


@settings(max_examples=5, deadline=None, derandomize=True)
@given(pairs, pairs, pairs)
@example((7, 8), (4, 3), (2, 2))
@example((7, 5), (1, 2), (3, 3))
def test_it_is_the_convolution_of_lax(size, window, strides):
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=(2, *size, 3)).astype("f"), rng.normal(size=(*window, 3, 2)).astype("f")

    @jax.jit
    def both(*arrays):
        layout = "NHWC", "HWIO", "NHWC"
        plain = jax.lax.conv_general_dilated(*arrays, strides, "SAME", dimension_numbers=layout)
        return by_patches(*arrays, strides, "SAME"), plain

    np.testing.assert_allclose(*both(images, kernel), atol=1e-4, strict=True)
