"""What the speed benchmark races against. Each function prepares a job, which then runs a number of steps or epochs.

PyTorch, learnergy and THRML are optional: see the `speed` extra.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.neural_network import BernoulliRBM

Job = Callable[[int], object]
Tables = dict[str, np.ndarray]
BATCH, RATE = 100, 1e-3


def _weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32)


def numpy_products(x: np.ndarray, hidden: int) -> Job:
    """The five matrix products of a step, and nothing else."""
    w, v = _weights(x.shape[1], hidden), x[:BATCH].copy()

    def run(epochs: int) -> None:
        for _ in range(epochs * len(x) // BATCH):
            h = v @ w
            v2 = h @ w.T
            h2 = v2 @ w
            _ = v.T @ h, v2.T @ h2

    return run


def jax_products(x: np.ndarray, hidden: int) -> Job:
    """The same five products on JAX's default device. Each step feeds the next, so that the compiler drops none."""

    def step(_: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, v = carried
        h = v @ w
        v2 = h @ w.T
        return jnp.clip(v.T @ h - v2.T @ (v2 @ w), -0.01, 0.01), v

    loop = jax.jit(lambda steps, start: jax.lax.fori_loop(0, steps, step, start))
    start = jax.device_put((_weights(x.shape[1], hidden), x[:BATCH]))
    return lambda epochs: jax.block_until_ready(loop(epochs * len(x) // BATCH, start))


def _in_torch(*arrays: np.ndarray) -> list[Any]:
    """Float32 tensors, which are on the GPU if JAX is, and multiply at JAX's default precision there."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    return [torch.tensor(x, device="cuda" if jax.default_backend() == "gpu" else "cpu").float() for x in arrays]


def _torch_draw(p: Any) -> Any:
    return p.new_empty(p.shape).uniform_().lt_(p)


def scikit_learn(x: np.ndarray, hidden: int) -> Job:
    return lambda epochs: BernoulliRBM(hidden, learning_rate=RATE, batch_size=BATCH, n_iter=epochs).fit(x)


def pytorch(x: np.ndarray, hidden: int) -> Job:
    """CD-1 with no autograd, fused products and updates in place."""
    import torch

    data, w, a, b = _in_torch(x, _weights(x.shape[1], hidden), np.zeros(x.shape[1]), np.zeros(hidden))
    rate, draw = RATE / BATCH, _torch_draw

    def run(epochs: int) -> None:
        with torch.no_grad():
            for _ in range(epochs):
                for rows in torch.randperm(len(data), device=data.device).split(BATCH):
                    v = data[rows]
                    h = torch.addmm(b, v, w).sigmoid_()
                    v2 = draw(torch.addmm(a, draw(h), w.T).sigmoid_())
                    h2 = torch.addmm(b, v2, w).sigmoid_()
                    w.addmm_(v.T, h, alpha=rate).addmm_(v2.T, h2, alpha=-rate)
                    a.add_((v - v2).sum(0), alpha=rate)
                    b.add_((h - h2).sum(0), alpha=rate)
        b.sum().item()  # This waits for the device.

    return run


def pytorch_gibbs(couplings: np.ndarray, chains: int) -> Job:
    """Block-Gibbs sweeps of an RBM with these couplings."""
    w, start = _in_torch(couplings, np.zeros((chains, len(couplings))))

    def run(sweeps: int) -> float:
        v = start
        for _ in range(sweeps):
            v = _torch_draw((_torch_draw((v @ w).sigmoid_()) @ w.T).sigmoid_())
        return v.sum().item()

    return run


def learnergy(x: np.ndarray, hidden: int) -> Job:
    import torch
    from learnergy.models.bernoulli import RBM

    logging.getLogger("learnergy").setLevel(logging.ERROR)
    data = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.zeros(len(x)))
    return lambda epochs: RBM(x.shape[1], hidden, learning_rate=RATE).fit(data, BATCH, epochs)


# Kind of unit -> its mean, and a draw, given its field.
_UNITS: dict[str, tuple[Callable[..., jax.Array], Callable[..., jax.Array]]] = {
    "bernoulli": (jax.nn.sigmoid, lambda key, f: jax.random.uniform(key, f.shape) < jax.nn.sigmoid(f)),
    "gaussian": (lambda f: f, lambda key, f: f + jax.random.normal(key, f.shape)),
    "noisy_relu": (jax.nn.relu, lambda key, f: jax.nn.relu(f + jax.random.normal(key, f.shape))),
    "poisson": (jnp.exp, lambda key, f: jax.random.poisson(key, jnp.exp(f))),
}


def plain_jax(views: Tables, kinds: dict[str, str], shared: int, private: int, hidden: str, generator: str) -> Job:
    """CD-1 for a multi-view harmonium, with explicit statistics, the data on the device, and a whole epoch in a scan.

    With one view and no private units it is an RBM. `generator` names the implementation of JAX's random keys.
    """
    data, sizes = jax.device_put(views), {"shared": shared} | {f"private_{name}": private for name in views if private}
    edges = [(name, h) for name in views for h in sizes if h in ("shared", f"private_{name}")]
    weights = {(name, h): _weights(views[name].shape[1], sizes[h]) for name, h in edges}
    biases = {h: np.zeros(n, np.float32) for h, n in sizes.items()}
    biases |= {name: np.log(x.mean(0)) if kinds[name] == "poisson" else 0 * x[0] for name, x in views.items()}
    mean, draw = _UNITS[hidden]

    def step(data: Any, params: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        def up(v: Any) -> Any:
            return {h: b[h] + sum(v[name] @ w[name, h] for name, to in edges if to == h) for h in sizes}

        (w, b), keys = params, dict(zip(biases, jax.random.split(batch[0], len(biases)), strict=True))
        v = {name: x[batch[1]] for name, x in data.items()}
        fields = up(v)
        h = {name: draw(keys[name], f).astype(float) for name, f in fields.items()}
        down = {name: b[name] + sum(h[to] @ w[name, to].T for one, to in edges if one == name) for name in v}
        v2 = {name: _UNITS[kinds[name]][1](keys[name], f).astype(float) for name, f in down.items()}
        p, q = v | jax.tree.map(mean, fields), v2 | jax.tree.map(mean, up(v2))
        w = {(i, j): w[i, j] + RATE / BATCH * (p[i].T @ p[j] - q[i].T @ q[j]) for i, j in edges}
        return (w, {i: b[i] + RATE * (p[i] - q[i]).mean(0) for i in b}), None

    @jax.jit
    def epoch(params: Any, data: Any, number: int, rows: jax.Array) -> Any:
        keys = jax.random.split(jax.random.key(number, impl=generator), len(rows))
        return jax.lax.scan(functools.partial(step, data), params, (keys, rows))[0]

    def run(epochs: int) -> None:
        params, rng = jax.device_put((weights, biases)), np.random.default_rng(0)
        for number in range(epochs):
            params = epoch(params, data, number, rng.permutation(len(next(iter(views.values())))).reshape(-1, BATCH))
        jax.block_until_ready(params)

    return run


def thrml(w: np.ndarray, chains: int) -> Job:
    """Block-Gibbs sweeps of an RBM with these couplings, as an Ising model."""
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes: list[Any] = [[SpinNode() for _ in range(n)] for n in w.shape]
    v, h = nodes
    fields, couplings = jnp.concatenate([w.sum(1), w.sum(0)]) / 4, jnp.ravel(w) / 4
    model = IsingEBM(v + h, [(i, j) for i in v for j in h], fields, couplings, jnp.array(1.0))
    program = IsingSamplingProgram(model, [Block(v), Block(h)], clamped_blocks=[])

    @functools.partial(jax.jit, static_argnums=0)
    def run(sweeps: int, keys: jax.Array) -> Any:
        schedule, start = SamplingSchedule(sweeps, 1, 1), [jnp.zeros(n, bool) for n in w.shape]
        return jax.vmap(lambda key: sample_states(key, program, schedule, start, [], [Block(v)]))(keys)

    return lambda sweeps: jax.block_until_ready(run(sweeps, jax.random.split(jax.random.key(0), chains)))


def numpyro_gibbs(w: np.ndarray, chains: int) -> Job:
    """Sweeps of `DiscreteHMCGibbs`, which visits one unit at a time. It needs a continuous site, so it is given one."""
    import numpyro
    from numpyro import distributions, infer

    def model() -> None:
        v, h = (
            numpyro.sample(name, distributions.Bernoulli(0.5).expand([n]))
            for name, n in zip("vh", w.shape, strict=True)
        )
        numpyro.sample("unused", distributions.Normal())
        numpyro.factor("energy", v @ jnp.asarray(w) @ h)

    inner = infer.HMC(model, num_steps=1, trajectory_length=None, adapt_step_size=False, adapt_mass_matrix=False)
    kernel = infer.DiscreteHMCGibbs(inner)
    first = kernel.init(jax.random.PRNGKey(0), 0, None, (), {})

    @jax.jit
    def run(sweeps: int, keys: jax.Array) -> Any:
        def chain(key: jax.Array) -> Any:
            return jax.lax.fori_loop(0, sweeps, lambda _, s: kernel.sample(s, (), {}), first._replace(rng_key=key))

        return jax.vmap(chain)(keys).z

    return lambda sweeps: jax.block_until_ready(run(sweeps, jax.random.split(jax.random.PRNGKey(0), chains)))
