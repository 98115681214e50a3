"""One small model, and each way of sharing it among four devices. Several processes import this."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType

import jax_cudnn_ops as jco
from jax_cudnn_ops import nn

NHWC = ("NHWC", "HWIO", "NHWC")
BATCH = 8
# A stem that is folded and repaired, a depthwise layer, and a transposed one.
KERNELS = ((3, 3, 3, 8), (3, 3, 1, 8), (2, 2, 8, 8))
MODES = ("auto", "explicit", "shard_map", "auto fsdp", "explicit fsdp")


def arguments():
    rng = np.random.default_rng(0)
    x, *kernels = (rng.normal(size=s).astype("float32") for s in ((BATCH, 32, 32, 3), *KERNELS))
    return x, [kernel / 4 for kernel in kernels]


def loss(module, x, kernels, out_sharding=None):
    conv = functools.partial(
        module.conv_general_dilated, dimension_numbers=NHWC, out_sharding=out_sharding
    )
    y = conv(x, kernels[0], (2, 2), "SAME")
    y = conv(jnp.tanh(y), kernels[1], (1, 1), "SAME", feature_group_count=8)
    if module is lax:
        y = lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    else:
        y = nn.max_pool(y, 2, channels_last=True)
    return jnp.sum(conv(y, kernels[2], (1, 1), [(1, 1)] * 2, (2, 2)) ** 2)


@functools.cache
def expected():
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        step = jax.jit(jax.grad(functools.partial(loss, lax), (0, 1)))
        return jax.device_get(step(*arguments()))


@contextlib.contextmanager
def step_for(interface, mode, devices, mesh_shape=(4,)):
    """Gives the jitted gradient of the loss, and the shardings of its arguments."""
    axis_type = AxisType.Auto if mode.startswith("auto") else AxisType.Explicit
    names = ("x", "y")[: len(mesh_shape)]
    mesh = jax.make_mesh(mesh_shape, names, (axis_type,) * len(names), devices=devices)
    of_kernel = P(None, None, None, "x") if mode.endswith("fsdp") else P()
    shardings = jax.NamedSharding(mesh, P("x")), [jax.NamedSharding(mesh, of_kernel)] * len(KERNELS)
    # lax wants to be told how a sharded kernel's result lies.
    fn = local = functools.partial(
        loss,
        lax if interface == "install" else jco,
        out_sharding=P("x") if mode == "explicit fsdp" else None,
    )
    if mode == "shard_map":
        fn = jax.shard_map(
            lambda *a: lax.psum(local(*a), "x"), in_specs=(P("x"), P()), out_specs=P()
        )
    with jax.set_mesh(mesh), jco.install() if interface == "install" else contextlib.nullcontext():
        step = jax.jit(jax.grad(fn, (0, 1)), in_shardings=shardings, out_shardings=shardings)
        yield step, shardings


def census(text):
    """Of a compiled program: our calls, XLA's convolutions, and the sizes that collectives give."""

    def sizes(collective):
        results = re.findall(rf"= (.*?) {collective}(?:-done)?\(", text)
        shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
        return sorted(int(np.prod([int(n) for n in shape.split(",")])) for shape in shapes)

    return {
        "ours": text.count('custom_call_target="jax_cudnn_ops'),
        "xla's": len(re.findall(r" convolution\(|__cudnn\$conv", text)),
        "gathered": sizes("all-gather"),
        "reduced": sizes("all-reduce") + sizes("reduce-scatter"),
        "moved": sizes("all-to-all") + sizes("collective-permute"),
    }


def check_census(counted, mode):
    assert counted["ours"] >= 11, counted  # Three passes of each convolution, and two of the pool.
    assert counted["xla's"] == 0, counted
    assert counted["reduced"], counted
    if mode.endswith("fsdp"):
        # Only kernels may travel, and the smallest activation has 4096 elements.
        assert max(counted["gathered"] + counted["moved"]) < 4096, counted
    else:
        assert counted["gathered"] == counted["moved"] == [], counted
