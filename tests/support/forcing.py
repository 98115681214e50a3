"""Forces a problem down a route that the tuner might not choose."""

import contextlib
import itertools
from unittest import mock

import host
import jax
import numpy as np
from support import ON_GPU, pick

from jax_cudnn_ops.config import Options
from jax_cudnn_ops.ffi import extension
from jax_cudnn_ops.gpu import Gpu, local_gpu
from jax_cudnn_ops.primitives import core
from jax_cudnn_ops.routes import left_to_xla, mending
from jax_cudnn_ops.tuning.choice import Choice
from jax_cudnn_ops.tuning.faults import Faults, try_plan
from jax_cudnn_ops.tuning.variants import find_variants

# It offers the most tilings.
OPTIONS = Options(selection="exhaustive", cache_dir=None)
SOME_GPU = Gpu(None, 0, "", 90)


def ways_of(problem):
    """By a route's name and a rewrite's, or None: the route, and the shortest variant for both."""
    ways = {}
    for variant in sorted(find_variants(problem, OPTIONS)[0], key=lambda v: len(v.rewrites)):
        for route, rewrite in itertools.product(variant.routes, (None, *variant.rewrites)):
            ways.setdefault((route.name, rewrite), (route, variant))
    return ways


def every_candidate(problem, gpu):
    """Each call that the problem could come to, beside what that call computes."""
    if left_to_xla(problem, OPTIONS):
        return
    for variant in find_variants(problem, OPTIONS)[0]:
        for route in variant.routes:
            final = variant.problem
            for settings in route.candidates(
                final, OPTIONS, gpu if route.name != "cudnn" else None
            ):
                yield final, route.call(final, OPTIONS, settings)
            repairs = [*variant.mendings, route.adds_zeros and mending.mending_of(final)]
            yield from ((repair, mending.call_for(repair)) for repair in repairs if repair)


def forced_choice(route, variant, rng):
    """One of the route's candidates for the variant, or None if it has none here."""
    problem, gpu = variant.problem, local_gpu()
    if route.name != "cudnn":
        offered = route.candidates(problem, OPTIONS, SOME_GPU)
        settings = pick(rng, *offered) if offered else None
    elif gpu is None:
        settings = {} if host.can_run(route.call(problem, OPTIONS, {})) else None
    else:
        offered = route.candidates(problem, Options(), gpu)
        plans = ((s, try_plan(route, problem, s, gpu, OPTIONS, Faults())) for s in offered)
        settings = next(({**s, "workspace": p.workspace_bytes} for s, p in plans if p), None)
    if settings is None:
        return None
    return Choice(route.name, "forced", variant.rewrites, {"workspace": 0, **settings})


def in_every_way(fn, *args):
    """Runs `fn` until each of its problems has taken each route and rewrite that accepts it.

    Returns the results of every run. Without a GPU, the host's handlers do the work.
    """
    rng, choices, results = np.random.default_rng(0), {}, []

    def choose(problem, options, slicing):
        problem = slicing.one_slice(problem)
        if problem not in choices:
            ways = {(r.name, v.rewrites): (r, v) for r, v in ways_of(problem).values()}
            choices[problem] = [c for way in ways.values() if (c := forced_choice(*way, rng))]
        return choices[problem][len(results) % len(choices[problem])]

    def handler_runs():
        return extension.execution_count() + len(host.slices_run)

    with mock.patch.object(core, "choose", choose), contextlib.ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(host.handlers())
        while not results or len(results) < max(map(len, choices.values())):
            before = handler_runs()
            results.append(jax.device_get(jax.jit(lambda *arrays: fn(*arrays))(*args)))
            assert handler_runs() > before
    return results
