"""How `nn` reads its arguments, and what it says about bad ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

X, W = np.ones((2, 4, 8, 8), "float32"), np.ones((6, 4, 3, 3), "float32")
INDICES = np.zeros(X.shape, int)

MISTAKES = [
    (lambda x: nn.conv(x[0, 0], W), "x must have a batch axis"),
    (lambda x: nn.conv(x, W[0]), "weight must have as many axes"),
    (lambda x: nn.conv(x, W[:, :3]), "x has 4 channels, but weight and groups=1 take 3"),
    (lambda x: nn.conv(x, W[:, :1], groups=4), "groups=4 must divide"),
    (lambda x: nn.conv(x, W, groups=0), "groups must be at least 1"),
    (lambda x: nn.conv(x, W, np.ones(5)), r"bias must have shape \[6\]"),
    (lambda x: nn.conv(x, W, stride=0), "stride must be at least 1"),
    (lambda x: nn.conv(x, W, stride=(1, 1, 1)), "stride needs one entry"),
    (lambda x: nn.conv(x, W, stride=1.5), "stride takes static integers"),
    (lambda x: nn.conv(x, W, dilation=5), "weight's window.*exceeds"),
    (lambda x: nn.conv(x, W, padding=-1), "padding must be at least 0"),
    (lambda x: nn.conv(x, W, padding="full"), "padding must be 'same'"),
    (lambda x: nn.conv(x, W, padding=[(1, 2, 3)] * 2), "nested padding"),
    (lambda x: nn.conv(x, W, padding="same", stride=2), "padding='same' needs a stride of 1"),
    (lambda x: nn.conv(x, W, activation="mish"), "activation must be .*'mish'"),
    (lambda x: nn.conv(x, W, residual=x), r"residual must have the result's shape \[2, 6, 6, 6\]"),
    (lambda x: nn.conv(x, W, precision="very"), "precision 'very'"),
    (lambda x: nn.conv_transpose(x, W), "x has 4 channels, but weight takes 6"),
    (lambda x: nn.conv_transpose(x, W[:4], output_padding=1), "output_padding"),
    (lambda x: nn.conv_transpose(x, W[:4], padding=9), "padding 9 leaves"),
    (lambda x: nn.max_pool(x, 0), "kernel_size must be at least 1"),
    (lambda x: nn.max_pool(x, 2, 0), "stride must be at least 1"),
    (lambda x: nn.max_pool(x, 2, padding="same"), "padding takes static integers"),
    (lambda x: nn.avg_pool(x, 2, divisor_override=0), "divisor_override"),
    (lambda x: nn.avg_pool(x.astype(int), 2), "floating-point"),
    (lambda x: nn.conv(x.astype(int), W.astype(int), activation="tanh"), "floating-point"),
    (lambda x: nn.adaptive_avg_pool(x, (1, 2, 3)), "output_size needs one entry"),
    (lambda x: nn.max_unpool(x, INDICES[0], 2), "indices must have the shape"),
    (lambda x: nn.max_unpool(x, x, 2), "indices must be integers"),
    (lambda x: nn.max_unpool(x, INDICES, 2, output_size=(30, 16)), "output_size"),
    (lambda x: nn.local_response_norm(x, 0), "size must be at least 1"),
    (lambda x: nn.local_response_norm(x, 3, x.sum()), "alpha takes a static number"),
    (lambda x: nn.softmax(x, 4), "axis 4 is out of range"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistakes_are_named_at_trace_time_with_the_shapes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=rf"nn\.\w+: .*{message}.*\(x is \w+\[\d"):
        jax.eval_shape(mistake, X)


def problem_of(layer):
    (row,) = jco.explain(layer)
    return repr(row.problem)


@pytest.mark.parametrize(
    "two", [(2, 2), [2, 2], [2], np.int64(2), np.array([2, 2]), (np.int8(2), 2)]
)
def test_sizes_as_people_type_them(two):
    for layer in (
        lambda n: nn.conv(X, W, None, n, n, n),
        lambda n: nn.conv_transpose(X, W[:4], None, n, n, dilation=n),
        lambda n: nn.max_pool(X, n, n, n, n),
        lambda n: nn.avg_pool(X, n, n, n),
        lambda n: nn.adaptive_max_pool(X, n),
        lambda n: nn.max_unpool(X, INDICES, n, n, n),
    ):
        assert problem_of(lambda layer=layer: layer(two)) == problem_of(
            lambda layer=layer: layer(2)
        )


def test_words_in_any_case():
    shouted = problem_of(
        lambda: nn.conv(X, W, padding="SAME", activation="ReLU", precision="HIGHEST")
    )
    assert shouted == problem_of(
        lambda: nn.conv(X, W, padding=1, activation="relu", precision="highest")
    )


def test_mixed_floats_promote():
    x, w = jnp.asarray(X, "bfloat16"), jnp.asarray(W, "bfloat16")
    assert nn.conv(x, w, np.ones(6, "float32")).dtype == jnp.float32
    assert nn.conv(x, w.astype("float16")).dtype == jnp.float32
    assert nn.conv(x, w, residual=1.0).dtype == jnp.bfloat16
    assert nn.conv_transpose(x, W[:4]).dtype == jnp.float32
