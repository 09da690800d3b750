"""The command line's compilation cache."""

import os
import subprocess
import sys

COMPILE = """
from mvh import cli
cli._cache_compilations()
import jax
for n in range(1, 12):
    jax.jit(jax.numpy.sin)(jax.numpy.ones(n))
print(jax.config.jax_compilation_cache_max_size)
"""


def test_the_cache_stays_within_its_limit(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def limit_and_size(**more):
        command = [sys.executable, "-W", "error::UserWarning", "-c", COMPILE]
        limit = subprocess.run(command, env=env | more, capture_output=True, check=True).stdout
        return int(limit), sum(path.stat().st_size for path in tmp_path.rglob("*-cache"))

    limit, size = limit_and_size(JAX_COMPILATION_CACHE_MAX_SIZE="20000")
    assert 0 < size <= limit == 20_000
    limit, size = limit_and_size()
    assert 20_000 < size < limit == 64 * 2**20
