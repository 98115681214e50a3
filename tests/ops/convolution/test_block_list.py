"""Which engines the block list stops, and where. test_engines.py shows why."""

import pytest

from jax_cudnn_ops import _extension as extension

WGRAD, LAST = {"kind": "kernel_gradient"}, {"channels_last": 1}
COMPILED = LAST | {"compiles": 1}
RAGGED = {"output": [1, 1, 8, 7]}
CAUSAL = {"filter": [8, 8, 1, 2], "dilation": [1, 32], "low": [0, 32]}
WORKSPACE_KNOB = 25


@pytest.mark.parametrize(
    ("change", "number", "version", "blocked"),
    [
        ({}, 5, 92301, True),
        ({}, 5, 92900, True),
        ({}, 6, 92301, False),
        (WGRAD, 5, 92301, False),
        ({"image": [1, 16, 124, 1282, 722]}, 1, 91400, True),
        ({"image": [1, 16, 124, 1282, 722]}, 1, 91500, False),
        ({"image": [1, 16, 124, 1282, 722], "channels_last": 1}, 1, 91400, False),
        ({"image": [1, 8, 4, 4, 4], "dtype": "float16"}, 47, 91900, True),
        ({"image": [1, 8, 4, 4, 4]}, 47, 91900, False),
        *(({"dtype": "float16"}, 47, version, True) for version in (90800, 91900, 92900)),
        (WGRAD | {"low": [0, 2], "high": [0, 0]}, 1, 91900, True),
        (WGRAD | {"low": [0, 0], "high": [1, 0]}, 20, 90800, True),
        (WGRAD | {"low": [1, 1], "high": [1, 1]}, 1, 91900, False),
        ({"low": [0, 2], "high": [0, 0]}, 1, 91900, False),
        ({}, 4, 91900, True),
        ({"allow_inexact": 1}, 4, 91900, False),
        ({"bias": 1}, 13, 91900, True),
        ({"kind": "input_gradient"}, 5, 91900, True),
        (WGRAD, 17, 91900, True),
        (WGRAD | RAGGED, 70, 91900, True),
        (WGRAD | RAGGED | LAST, 70, 91900, False),
        (WGRAD | RAGGED, 70, 92900, True),
        ({"image": [1, 1, 8, 7]}, 72, 91900, True),
        ({"compiles": 1}, 99, 92300, True),
        (COMPILED, 72, 91900, False),
        (CAUSAL, 72, 91900, True),
        (CAUSAL | {"bias": 1}, 53, 91900, True),
        (CAUSAL | {"kind": "input_gradient"}, 78, 91900, True),
        (CAUSAL | WGRAD, 70, 91900, True),
        (CAUSAL, 57, 91900, False),
        (CAUSAL | COMPILED, 99, 92300, True),
        (CAUSAL | COMPILED | {"filter": [8, 8, 1, 33], "dilation": [1, 1]}, 99, 92300, True),
        (CAUSAL | COMPILED | {"dilation": [1, 31], "low": [0, 31]}, 72, 91900, False),
        (CAUSAL | COMPILED | {"high": [1, 32]}, 71, 91900, False),
        (COMPILED | {"stride": [9, 1]}, 99, 92300, True),
        (COMPILED | {"stride": [8, 8]}, 72, 91900, False),
        (WGRAD, 47, 92300, True),
        (WGRAD | {"dtype": "float32"}, 47, 91900, False),
        (WGRAD | {"allow_inexact": 1}, 47, 91900, False),
        (LAST | {"knobs": [WORKSPACE_KNOB, 1]}, 58, 91900, True),
        (LAST | {"knobs": [WORKSPACE_KNOB, 2]}, 58, 91900, False),
        (LAST | {"knobs": [WORKSPACE_KNOB, 2], "filter": [4, 8, 1, 1]}, 58, 91900, True),
        ({"knobs": [WORKSPACE_KNOB, 2]}, 58, 91900, True),
        ({"knobs": [WORKSPACE_KNOB, 0]}, 58, 91900, False),
        ({"knobs": [WORKSPACE_KNOB, 1, 27, 1]}, 65, 91900, False),
    ],
)
def test_the_block_list_stops_a_fault_on_every_version(change, number, version, blocked):
    attributes = {
        "kind": "forward",
        "dtype": "bfloat16",
        "image": [1, 1, 8, 8],
        "filter": [8, 8, 1, 1],
        "output": [1, 1, 8, 8],
        "stride": [1, 1],
        "dilation": [1, 1],
        "low": [0, 0],
        "high": [0, 0],
        "engine": number,
        **change,
    }
    assert extension.is_blocked(attributes, version) == blocked
