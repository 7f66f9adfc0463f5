"""Fully sharded data-parallel training, in one process or several, with a sharded checkpoint.

    JAX_PLATFORMS=hlocc HLOCC_CPU_DEVICES=4 python fsdp.py /tmp/checkpoint
    JAX_PLATFORMS=hlocc HLOCC_CPU_DEVICES=2 mpirun -n 2 python fsdp.py /tmp/checkpoint --coordinator 127.0.0.1:7777

Without mpirun or Slurm, start each process by hand, and add `--processes 2 --process N`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

LAYERS, WIDTH, BATCH, STEPS = 3, 64, 256, 20

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--coordinator", help="the address and port of process 0")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
options = parser.parse_args()
if options.coordinator:
    jax.distributed.initialize(
        options.coordinator, options.processes, options.process, coordinator_bind_address=options.coordinator
    )

mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
by_rows, by_rows_of_each_layer = (
    jax.NamedSharding(mesh, spec) for spec in (jax.P("fsdp"), jax.P(None, "fsdp"))
)


def initial_weights():
    return jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / WIDTH


def loss(weights, x):
    y, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, weights)
    return jnp.mean((y - jnp.roll(x, 1, axis=1)) ** 2)


@jax.jit(donate_argnums=0)
def train(weights, x):
    value, gradient = jax.value_and_grad(loss)(weights, x)
    return weights - 2.0 * gradient, value


def batch(step):
    """Each process loads only its own rows."""
    rows = np.random.default_rng(step).normal(size=(BATCH, WIDTH)).astype(np.float32)
    return jax.make_array_from_process_local_data(
        by_rows, np.split(rows, jax.process_count())[jax.process_index()]
    )


weights = jax.jit(initial_weights, out_shardings=by_rows_of_each_layer)()
for step in range(STEPS):
    weights, value = train(weights, batch(step))
    if step == STEPS // 2:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(options.checkpoint.absolute(), {"weights": weights}, force=True)
            checkpointer.wait_until_finished()
            like = jax.ShapeDtypeStruct(weights.shape, weights.dtype, sharding=weights.sharding)
            weights = checkpointer.restore(options.checkpoint.absolute(), {"weights": like})["weights"]
    if jax.process_index() == 0:
        print(f"step {step}: loss {float(value):.6f}")
if jax.process_index() == 0:
    print(
        f"each of {jax.device_count()} devices holds {weights.addressable_data(0).shape} of {weights.shape}"
    )
