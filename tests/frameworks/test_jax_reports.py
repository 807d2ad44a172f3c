import pytest

from toolkit import diagnostics

jax = pytest.importorskip("jax")
jnp = jax.numpy


def fail(value):
    raise ValueError([value] and "no")


def shown(call):
    with pytest.raises(ValueError, match="no") as caught:
        call()
    return diagnostics.capture(caught.value).text().rpartition("value = ")[2].splitlines()[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_array_shows_its_shape_device_range_and_nans(dtype):
    array = jnp.arange(12, dtype=dtype).reshape(3, 4).at[1, 1].set(jnp.nan)
    assert shown(lambda: fail(array)) == f"jax.Array(3, 4) {dtype} cpu:0, range [0, 11], 1 NaN"


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.checkpoint])
def test_a_tracer_shows_its_shape(transform):
    assert shown(lambda: transform(fail)(jnp.ones((3, 4)))).endswith("(3, 4) float32, traced")


def test_a_donated_array_is_not_read():
    array = jnp.ones(3)
    array.delete()
    assert shown(lambda: fail(array)) == "jax.Array(3,) float32, deleted"


def test_a_random_key_is_shown():
    assert "key<" in shown(lambda: fail(jax.random.key(0)))
