"""Programs written against the first release keep working. interface.json records its interface."""

import builtins
import dataclasses
import inspect
import json
import operator
from pathlib import Path

import numpy as np
import pytest

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.options import Options

RELEASED = json.loads((Path(__file__).parent / "interface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_every_call_that_it_took(name):
    released = RELEASED["functions"][name]
    now = [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(operator.attrgetter(name)(jco)).parameters.values()
    ]
    positional = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [p for p in released if p not in now] == []
    required = [p for p in now if p[2] is None and not p[1].startswith("VAR")]
    assert [p for p in required if p not in released] == []


@pytest.mark.parametrize(("name", "base"), RELEASED["exceptions"].items())
def test_an_exception_keeps_its_base(name, base):
    assert issubclass(getattr(jco, name), getattr(builtins, base))


def test_options_keep_their_defaults():
    assert RELEASED["options"].items() <= dataclasses.asdict(Options()).items()


def test_results_keep_their_fields():
    (row,) = jco.explain(jco.nn.relu, np.ones(3))
    assert [name for name in RELEASED["row"] if not hasattr(row, name)] == []
    assert list(jco.cache_info()._fields) == RELEASED["cache_info"]
