"""Training steps of a small transformer under each kind of parallelism, planned by hlocc and by XLA's CPU back end.

python tests/spmd/transformer_steps.py [--values] [CASE...] prints one line of JSON for each case.
"""

import json
import math
import os
import sys

os.environ |= {"JAX_PLATFORMS": "hlocc,cpu", "HLOCC_TARGET": "cpu", "JAX_NUM_CPU_DEVICES": "8"}

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hlocc import driver, frontend
from hlocc.ir import ops
from hlocc.targets import parse_target

LAYERS, BATCH, LENGTH, WIDTH, HEADS, VOCABULARY, EXPERTS = 2, 16, 64, 128, 8, 256, 4
# The mesh, and its axes for the batch, the sequence, the weights' rows, the heads, and the experts.
CASES = {
    "data": ((8,), "a", None, None, None, None),
    "fsdp": ((8,), "a", None, "a", None, None),
    "tensor": ((4,), None, None, None, "a", None),
    "data+tensor": ((2, 2), "a", None, None, "b", None),
    "fsdp+tensor": ((4, 2), "a", None, "a", "b", None),
    "sequence": ((2, 4), "a", "b", None, None, None),
    "expert": ((4,), "a", None, None, None, "a"),
}


def arguments(case):
    """The weights and the tokens, and the partition spec of each."""
    _, batch, sequence, rows, heads, experts = CASES[case]
    layer = dict.fromkeys("qkv", ((WIDTH, HEADS, WIDTH // HEADS), (rows, heads)))
    layer["o"], layer["scale"] = ((HEADS, WIDTH // HEADS, WIDTH), (heads, None, rows)), ((WIDTH,), ())
    layer["up"], layer["down"] = ((WIDTH, 4 * WIDTH), (rows, heads)), ((4 * WIDTH, WIDTH), (heads, rows))
    if experts:
        layer |= {name: ((EXPERTS, *layer[name][0]), (experts,)) for name in ("up", "down")}
        layer["router"] = (WIDTH, EXPERTS), ()
    table = {name: ((LAYERS, *shape), (None, *spec)) for name, (shape, spec) in layer.items()}
    table["embedding"], table["head"] = (
        ((VOCABULARY, WIDTH), (heads, rows)),
        ((WIDTH, VOCABULARY), (rows, heads)),
    )
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, (shape, _) in table.items()}
    tokens = random.integers(0, VOCABULARY, (BATCH, LENGTH), np.int32)
    return (weights, tokens), ({name: P(*spec) for name, (_, spec) in table.items()}, P(batch, sequence))


def train_step(weights, tokens, constrain, is_scanned):
    def block(x, w):
        h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * (1 + w["scale"])
        q, k, v = (jnp.einsum("bsd,dhe->bshe", h, w[name]) for name in "qkv")
        scores = jnp.where(jnp.tri(LENGTH, dtype=bool), jnp.einsum("bshe,bthe->bhst", q, k) / 4, -1e9)
        x = x + jnp.einsum("bshe,hed->bsd", jnp.einsum("bhst,bthe->bshe", jax.nn.softmax(scores), v), w["o"])
        if "router" not in w:
            return constrain(x + jax.nn.gelu(x @ w["up"]) @ w["down"]), None
        hidden = jax.nn.gelu(jnp.einsum("bsd,edf->ebsf", x, w["up"]))
        outputs = jnp.einsum("ebsf,efd->ebsd", hidden, w["down"])
        return constrain(x + jnp.einsum("ebsd,bse->bsd", outputs, jax.nn.softmax(x @ w["router"]))), None

    def loss(weights):
        x = constrain(weights["embedding"][tokens])
        layers = {name: w for name, w in weights.items() if name not in ("embedding", "head")}
        if is_scanned:
            x, _ = jax.lax.scan(block, x, layers)
        for number in () if is_scanned else range(LAYERS):
            x, _ = block(x, {name: w[number] for name, w in layers.items()})
        logits = jax.nn.log_softmax(x @ weights["head"])
        return -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), value


def lowered_step(name, platform):
    case, _, variant = name.partition("/")
    sizes, (values, specs) = CASES[case][0], arguments(case)
    mesh = Mesh(np.reshape(jax.devices(platform)[: math.prod(sizes)], sizes), tuple("ab"[: len(sizes)]))
    placed = jax.device_put(values, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def step(weights, tokens):
        activations = NamedSharding(mesh, specs[1])
        return train_step(
            weights, tokens, lambda x: jax.lax.with_sharding_constraint(x, activations), variant == "scan"
        )

    return jax.jit(step, donate_argnums=0).lower(*placed), placed


def bytes_received(computation, partitions):
    """What one device receives in one run, by ring algorithms."""
    total = 0
    for inst in computation.instructions:
        if isinstance(inst.op, ops.Iteration):
            total += LAYERS * bytes_received(inst.op.body, partitions)
        elif inst.op.is_collective:
            size = max(inst.shape.nbytes, sum(x.shape.nbytes for x in inst.operands))
            groups = getattr(inst.op, "replica_groups", None)
            share = 1 if groups is None else 1 - 1 / (len(groups[0]) if groups else partitions)
            total += size * share * (2 if inst.opcode == "all-reduce" else 1)
        else:
            total += sum(bytes_received(callee, partitions) for callee in inst.called())
    return int(total)


def compare(name, with_values):
    lowered, placed = lowered_step(name, "cpu")
    theirs, cpu = lowered.compile(), parse_target("cpu")
    module = driver.read_module(frontend.load_source(lowered), partition=True)
    ours = driver.Compilation(module, cpu, driver.resolve_options(cpu))
    shardings, devices = jax.tree.leaves(theirs.output_shardings), range(module.partitions)
    same_shardings = all(
        [tuple(range(n)[part] for n, part in zip(tiling.shape, index)) for index in indices]
        == [
            tuple(range(n)[part] for n, part in zip(tiling.shape, tiling.slices(device)))
            for device in devices
        ]
        for tiling, sharding in zip(ours.module.tilings.results, shardings, strict=True)
        for indices in [sharding.devices_indices_map(tiling.shape).values()]
    )
    if with_values:
        own, own_placed = lowered_step(name, "hlocc")
        for found, expected in zip(*map(jax.tree.leaves, (own.compile()(*own_placed), theirs(*placed)))):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    their_entry = frontend.parse(theirs.as_text(), verify=False, fill_constants=True).entry
    return {
        "case": name,
        "same_shardings": same_shardings,
        "bytes": [bytes_received(entry, module.partitions) for entry in (ours.optimized.entry, their_entry)],
        "scratch": [ours.assignment.temp_bytes, theirs.memory_analysis().temp_size_in_bytes],
    }


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--values"]
    for name in names or [case + variant for case in CASES for variant in ("", "/scan")]:
        print(json.dumps(compare(name, "--values" in sys.argv)), flush=True)
