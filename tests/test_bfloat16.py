"""--bfloat16 rounds the operands of the hidden layers' products, and nothing else."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cli, leaves, saved_state
from test_endings import bn, cql, each, flags, rank, rnn, sac

SCRIPTS = sac, bn, rnn, cql, rank


def test_the_helper_is_the_same_text_in_every_script():
    texts = [inspect.getsource(script) for script in SCRIPTS]
    assert len({re.search(r"@jax.custom_vjp.*?=product\)", text, re.S)[0] for text in texts}) == 1


def test_operands_are_rounded_in_all_three_products_and_sums_are_not():
    odd = 1 + 2**-9  # bfloat16 has 8 bits, so this is 1 to it
    x, w = jnp.full((257, 1, 257), odd), jnp.full((257, 257), odd)
    y, backward = jax.vjp(sac.bfloat16_product, x, w)
    for total in (y, *backward(jnp.full(y.shape, odd))):
        assert total.dtype == jnp.float32
        assert np.unique(total).tolist() == [257]  # which bfloat16 cannot hold


def test_the_gradients_are_a_products():
    rng = np.random.default_rng(0)
    x, w, slope = (np.float32(rng.integers(-9, 9, s)) for s in [(2, 3, 4), (4, 5), (2, 3, 5)])
    ours, exact = (jax.vjp(f, x, w)[1](slope) for f in (sac.bfloat16_product, jnp.matmul))
    assert all(map(np.array_equal, ours, exact))


def test_observations_and_outputs_keep_their_precision():
    obs = jnp.ones((1, 3))
    for sizes, products in {(8,): 0, (8, 8, 8): 2}.items():
        actor = sac.Actor(sac.Args(hidden_sizes=sizes, bfloat16=True), 1)
        text = str(jax.make_jaxpr(actor.init)(jax.random.key(0), obs))
        assert text.count("name=bfloat16_product") == products


@each(*SCRIPTS)
def test_it_trains_nearly_as_float32_does_and_saves_float32(script):
    wide = "--hidden-sizes 8 8 --eval-episodes 0" + " --critic-hidden-sizes 8 8" * (script is bn)
    cli(script, f"{flags(script, 14, folder='exact')} {wide}")
    cli(script, f"{flags(script, 14, folder='rounded')} {wide} --bfloat16")
    exact, rounded = (script.Checkpoints(run).policy() for run in ("exact", "rounded"))
    gaps = np.concatenate(
        [abs(a - b).ravel() for a, b in zip(leaves(exact), leaves(rounded), strict=True)]
    )
    assert gaps.max() > 0 and np.median(gaps) == pytest.approx(0, abs=1e-4)
    assert {x.dtype for x in leaves(saved_state("rounded")) if x.dtype.kind in "fV"} == {
        np.dtype("f")
    }
