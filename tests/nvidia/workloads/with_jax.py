"""JAX trains a small network, or runs a Pallas kernel that writes past its 1024-element result."""

import os
import sys

import jax
import jax.numpy as jnp

# Other tests share the GPU, and the tuner may choose otherwise in each run.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"


def loss(weights: jax.Array, batch: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(batch @ weights) @ weights.T - batch) ** 2)


def train() -> None:
    weights = jax.random.normal(jax.random.key(0), (64, 32)) / 8
    step = jax.jit(jax.value_and_grad(loss))
    for seed in range(1, 6):
        value, gradient = step(weights, jax.random.normal(jax.random.key(seed), (128, 64)))
        weights -= gradient
        print(float(value).hex())


def overflow() -> None:
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def fill_with_ones(result) -> None:  # type: ignore[no-untyped-def]
        result[pallas.ds(pallas.program_id(0), 1)] = jnp.ones(1)

    shape = jax.ShapeDtypeStruct((1024,), jnp.float32)
    backend = triton.CompilerParams()
    print(pallas.pallas_call(fill_with_ones, shape, grid=1025, compiler_params=backend)().sum())


if sys.argv[1] == "stream-ordered":
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
if sys.argv[1] == "overflow":
    overflow()
else:
    train()
