"""Runs the real handlers in a process of their own: on the GPU, or else on the mocks."""

import json

import pytest

from support import ON_GPU, python

only_on_mocks = pytest.mark.skipif(ON_GPU, reason="the real libraries are loaded")


def with_handlers(program, **environment):
    """Runs a program in a new process, and returns its variable `result`."""
    start = f"""
        import json, sys
        import jax, numpy as np
        from support import mock_nvidia as mock
        from support.hand_made_calls import *
        from jax_cudnn_ops import _extension as extension
        {"" if ON_GPU else "mock.load()"}
    """
    end = "\n        print(json.dumps(result))"
    return json.loads(python(start + program + end, JAX_CUDNN_OPS_CACHE_DIR="none", **environment))
