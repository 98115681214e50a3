"""Random convolution Problems of the classes that each route and rewrite serves."""

import dataclasses

import numpy as np

from jax_cudnn_ops.ops.convolution.problem import Convolution

from support import pick

HALVES = ("bfloat16", "float16")
KINDS = list(Convolution.ROLES)


def layer(rng, groups, channels, features, window, stride=1, dilation=1, dtypes=(), **more):
    """A problem of this class, with a random size, padding, type and layout."""
    stride, dilation = (tuple(np.broadcast_to(n, len(window)).tolist()) for n in (stride, dilation))
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
    extents = [(40, 67, 128), (8, 13, 24), (4, 7)][len(window) - 1]
    low = [0 if k == s else pick(rng, 0, n // 2, n - 1) for n, k, s in zip(spans, window, stride)]
    image = [max(pick(rng, *extents), n) for n in spans]
    reach = [i + a + pick(rng, 0, a) - n for i, a, n in zip(image, low, spans)]
    dtype = pick(rng, *(dtypes or (*HALVES, "float32")))
    problem = Convolution(
        kind="forward",
        dtype=dtype,
        result_dtype=dtype,
        batch=pick(rng, 2, 4, 6),
        groups=groups,
        channels=groups * channels,
        features=groups * features,
        image=tuple(image),
        output=tuple(n // s + 1 for n, s in zip(reach, stride)),
        window=window,
        stride=stride,
        dilation=dilation,
        low=tuple(low),
        channels_last=pick(rng, False, True),
    )
    return dataclasses.replace(problem, **more)


def any_direct(rng):
    rank = pick(rng, 1, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(rng, *choices) for _ in range(rank))

    problem = layer(
        rng,
        pick(rng, 1, 3, 8, 12, 37),
        *pick(rng, (1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (3, 8), (4, 4)),
        per_axis(3, 4, 17, 37) if rank == 1 else per_axis(1, 2, 3, 3, 4, 5),
        pick(rng, 1, per_axis(1, 2, 2, 3, 4)),
        pick(rng, 1, per_axis(1, 2, 3, 4)),
        (*HALVES, "float32", "float64"),
    )
    # Negative padding, and windows that see nothing else.
    shifted = tuple(low + pick(rng, 0, 0, -1, 2) for low in problem.low)
    return dataclasses.replace(problem, low=shifted)


def any_tensor_core(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(rng, *choices) for _ in range(rank))

    widths = [pick(rng, 8, 12, 16, 24, 33, 48), pick(rng, 2, 3, 6, 8, 16, 20, 32)]
    problem = layer(
        rng,
        pick(rng, 1, 1, 2, 3),
        *rng.permutation(widths).tolist(),
        per_axis(1, 3, 4, 11, 19) if rank == 1 else per_axis(1, 2, 3, 3, 3, 5 if rank == 2 else 3),
        pick(rng, 1, 1, per_axis(1, 2, 2, 3, 4)),
        pick(rng, 1, 1, per_axis(1, 2, 3, 9 if rank < 3 else 1)),
    )
    shifted = tuple(low + pick(rng, 0, 0, 0, -1, 2) for low in problem.low)
    return dataclasses.replace(problem, low=shifted)


def wide_and_dilated(rng):
    """The tensor-core route takes only its kernel gradient."""
    widths = rng.permutation([pick(rng, 136, 192), pick(rng, 144, 264)]).tolist()
    window, dilation = pick(rng, ((11,), 5), ((2,), 32), ((2, 3), (1, 18)))
    return layer(rng, 1, *widths, window, 1, dilation, batch=2, kind="kernel_gradient")


def any_wide(rng):
    """For the wgmma kernels. It has few positions, since each takes thousands of products."""
    rank = pick(rng, 1, 2, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(rng, *choices) for _ in range(rank))

    widths = [pick(rng, 64, 72, 80, 96, 136), pick(rng, 32, 40, 64, 72)]
    problem = layer(
        rng,
        1,
        *rng.permutation(widths).tolist(),
        per_axis(*[(1, 2, 3, 4, 7), (1, 2, 3, 3, 3, 5), (1, 2, 3)][rank - 1]),
        pick(rng, 1, 1, per_axis(1, 2, 2, 3)),
        pick(rng, 1, 1, per_axis(1, 2, 3 if rank < 3 else 1)),
        batch=2,
    )
    shifted = tuple(low + pick(rng, 0, 0, 0, -1, 2) for low in problem.low)
    return dataclasses.replace(problem, low=shifted, features_last=problem.channels_last)


def large_windows(rng):
    window = pick(rng, (7, 7), (13, 13), (31, 31), (51, 5), (8, 19))
    return layer(rng, pick(rng, 1, 3), 1, 1, window, dtypes=HALVES)


def stem(rng):
    geometry = pick(rng, ((7, 7), 2), ((3, 3), 2), ((5,), 4), ((3, 4, 3), (1, 2, 2)))
    return layer(rng, 1, pick(rng, 1, 3), pick(rng, 8, 12), *geometry)


def patches(rng):
    window = pick(rng, (4, 4), (2, 2, 2), (3, 2), (5,))
    return layer(rng, 1, pick(rng, 3, 8), 16, window, window)


def narrow(rng):
    return layer(rng, 1, pick(rng, 8, 24), pick(rng, 1, 3, 8), pick(rng, (3, 3), (7,), (3, 1, 2)))


def grouped(rng):
    return layer(rng, 16, *pick(rng, (4, 4), (8, 8), (2, 4)), (3, 3), pick(rng, 1, 2))


# The route and rewrite to force, and the problems that call for them.
CLASSES = {
    ("cudnn", "as_matrix_product"): patches,
    ("cudnn", "space_to_depth"): stem,
    ("cudnn", "wider_space_to_depth"): stem,
    ("cudnn", "folded_rows"): narrow,
    ("cudnn", "folded_outputs"): narrow,
    ("cudnn", "other_layout"): narrow,
    ("cudnn", "in_float32"): lambda rng: layer(rng, 2, 8, 8, (3, 3), dtypes=HALVES),
    ("cudnn", "evenly_padded"): lambda rng: layer(
        rng, 1, 8, 8, (3,), low=(2,), image=(9,), output=(9,)
    ),
    ("cudnn", "trimmed"): lambda rng: layer(rng, 1, 8, 8, (3, 3), low=(-1, 4)),
    ("cudnn", None): grouped,
    ("banded", None): large_windows,
    ("tensor_core", None): any_tensor_core,
    ("tensor_core", "space_to_depth"): stem,
    ("kernel", "features_last"): lambda rng: dataclasses.replace(
        any_direct(rng), channels_last=True
    ),
}
