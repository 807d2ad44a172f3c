import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = np.array([[1.0, 2.0], [0.0, 0.0]], "float32")
WRAPPERS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def whiten(x):
    with jax.named_scope("encoder"), jax.named_scope("norm"):
        return x / x.sum(-1, keepdims=True)


@WRAPPERS
def test_a_forward_nan_is_named_and_a_harmless_one_is_not(found, wrap):
    @wrap
    def loss(x):
        harmless = jnp.where(x > 0, jnp.log(x - 0.5), 0)
        masked = jax.nn.softmax(jnp.where(np.array([True, False]), x, -jnp.inf))
        return (harmless + masked + whiten(x)).sum()

    assert found(lambda: float(loss(jnp.asarray(X + 1))))[0] is None
    origin, line = found(lambda: float(loss(jnp.asarray(X))))
    assert (origin.module, origin.direction, origin.kind) == ("encoder.norm", "forward", "made")
    assert "x / x.sum" in line


@WRAPPERS
def test_a_nan_of_the_gradient_is_named_a_step_later(found, wrap):
    def loss(weights, x):
        return jnp.sqrt(jnp.square(x * weights).sum(-1)).sum()

    @wrap
    def step(weights, x):
        value, gradient = jax.value_and_grad(loss)(weights, x)
        return weights - gradient, value

    origin, line = found(lambda: float(step(step(jnp.ones(2), X)[0], X + 1)[1]))
    assert origin.direction == "backward"
    assert "jnp.sqrt" in line


def test_loops_branches_and_donation_are_seen_through_and_print_once(found, capsys):
    def body(total, row):
        jax.debug.print("row")
        return total + jax.lax.cond(total > 0, whiten, jnp.abs, row).sum(), row

    @functools.partial(jax.jit, donate_argnums=0)
    def loss(x):
        total, rows = jax.lax.scan(jax.checkpoint(body), 0.0, x)
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1]), (0, total)), rows

    assert "x / x.sum" in found(lambda: float(loss(jnp.array(X))[0][1]))[1]
    jax.effects_barrier()
    assert capsys.readouterr().out.count("row") == 2


def test_a_nan_from_outside_is_told_apart(found):
    loss = jax.jit(lambda params, x: (params["w"] * x).sum())
    origin, _ = found(lambda: float(loss({"w": jnp.ones(2)}, X * np.nan)))
    assert origin.kind == "data"
    params = {"w": jnp.array([1.0, jnp.nan])}
    origin, _ = found(lambda: float(loss(params, X)))
    assert (origin.kind, origin.holder) == ("weights", "params['w']")


def test_the_program_runs_as_it_does_unwatched(found):
    def program():
        noise = jax.random.normal(jax.random.key(0), (4,))
        if hasattr(jax, "set_mesh"):
            mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
            with jax.set_mesh(mesh):
                spec = jax.sharding.PartitionSpec()
                noise = jax.shard_map(jnp.exp, in_specs=spec, out_specs=spec)(noise)
        results.append(np.asarray(jax.jit(jax.vmap(jax.grad(jax.nn.gelu)))(jax.nn.relu(noise))))

    results = []
    program()
    found(program)
    assert results[0].tolist() == results[1].tolist()
