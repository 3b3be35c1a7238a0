"""A JAX loop: a small network learns the colours of a chequerboard, on data that it makes.

    python examples/python/jax_loop.py

The short last batch is padded and masked, so the step is compiled only once.
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ringfeed

POINTS = 10_000
HIDDEN = 64
EPOCHS = 5
RATE = 0.5

Weights = dict[str, jax.Array]


def save_points(folder: Path) -> dict[str, object]:
    # JAX has no 64-bit dtypes by default, and fields of 32 bits reach it without a copy.
    points = np.random.default_rng(0).uniform(-2, 2, (POINTS, 2)).astype(np.float32)
    fields = {"point": str(folder / "points.npy"), "colour": str(folder / "colours.npy")}
    np.save(fields["point"], points)
    np.save(fields["colour"], np.sign(points.prod(axis=1)))
    return {"kind": "npy", "fields": fields}


@jax.jit
def step(weights: Weights, batch: ringfeed.Batch, mask: jax.Array) -> tuple[Weights, jax.Array]:
    """The new weights, and how many points the old ones got right."""

    def loss(weights: Weights) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.relu(batch["point"] @ weights["hidden"]) @ weights["out"]
        margins = scores * batch["colour"]
        return jax.nn.softplus(-margins).mean(where=mask), (margins > 0).sum(where=mask)

    gradients, right = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(lambda old, slope: old - RATE * slope, weights, gradients), right


def main() -> None:
    weights = {
        "hidden": jax.random.normal(jax.random.key(0), (2, HIDDEN)),
        "out": jnp.zeros(HIDDEN),
    }
    with tempfile.TemporaryDirectory() as folder:
        spec = {
            "source": save_points(Path(folder)),
            "shuffle": True,
            "batch": {"size": 256, "last": "pad"},
        }
        with ringfeed.Loader(spec, framework="jax") as loader:
            for epoch in range(EPOCHS):
                right = count = 0
                for batch in loader:
                    weights, more = step(weights, batch, batch.mask)
                    right, count = right + more, count + batch.count
                print(f"epoch {epoch}: {count} points, accuracy {right / count:.2%}")


if __name__ == "__main__":
    main()
