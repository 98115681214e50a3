"""The real comparison with the reference: on a GPU, or else on the mock driver."""

import pytest

from support.processes import with_handlers

KERNELS = [
    "row_norm",
    "channel_sums",
    "interpolation",
    "grid_sample",
    "grid_sample_image_gradient",
    "pooling",
    "softmax",
    "direct",
    "tensor_core_gradient",
]


@pytest.fixture(scope="module")
def differences():
    return with_handlers(f"""
        from dataclasses import replace
        from jax_cudnn_ops.core.gpu import Gpu, local_gpu
        from jax_cudnn_ops.core.options import Options
        from jax_cudnn_ops.ops.convolution.routes import direct, tensor_core
        from jax_cudnn_ops.pointwise.activations import named
        from jax_cudnn_ops.pointwise.program import Extent
        from jax_cudnn_ops.tuning import comparison

        def difference(problem, call, /, **changes):
            plan = extension.plan(0, call.family, {{**call.attributes, **changes}})
            return comparison.difference(problem, plan, local_gpu())

        mock.settings["runs_kernels"] = True
        calls = {{name: sound_calls()[name] for name in {KERNELS}}}
        spoiled = {{
            "row_norm": {{"CENTERED": 0}},
            "channel_sums": {{"scalars": [1, 7, 256, 1], "slice_bytes": [3584, 28, 28]}},
            "interpolation": {{"TAPS": [1, 1, 2]}},
            "grid_sample": {{"PADDING": 1}},
            "grid_sample_image_gradient": {{"ALIGNED": 1}},
            "pooling": {{"NEGATED": 1}},
            "softmax": {{"LOG": 1}},
        }}
        for name, route in (("direct", direct), ("tensor_core_gradient", tensor_core)):
            fused = [replace(calls[name][0], prologue=named(each)) for each in ("sigmoid", "tanh")]
            if name == "direct":
                fused = [replace(each, moments=Extent.CHANNEL) for each in fused]
            settings = route.ROUTE.propose(fused[0], Options(), Gpu(None, 0, "", 90))[0]
            right, wrong = (route.ROUTE.call(each, Options(), settings) for each in fused)
            calls[name], spoiled[name] = (fused[0], right), wrong.attributes
        result = {{}}
        for name, (problem, call) in calls.items():
            # The reference takes the whole batch, and then one sample that is repeated.
            for comparison._MOST_BYTES in (2**24, 1):
                comparison.compile_reference.cache_clear()
                found = difference(problem, call), difference(problem, call, **spoiled[name])
                result.setdefault(name, []).append(found)
    """)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_right_kernel_passes_and_a_spoiled_one_does_not(kernel, differences):
    for right, spoiled in differences[kernel]:
        assert right is None
        assert "differs from XLA's result" in spoiled


def test_data_that_give_only_zeros_prove_nothing():
    complaint = with_handlers("""
        from jax_cudnn_ops.core.gpu import local_gpu
        from jax_cudnn_ops.tuning import comparison

        mock.settings["runs_kernels"] = True
        comparison._noise = lambda tensor, seed: jnp.zeros(tensor.shape, tensor.dtype)
        problem, call = sound_calls()["interpolation"]
        try:
            result = comparison.difference(problem, extension.plan(0, *call), local_gpu())
        except jco.CudnnError as error:
            result = str(error)
    """)
    assert "prove nothing" in complaint


def test_a_check_does_not_wait_for_other_references():
    assert with_handlers("""
        import threading
        from jax_cudnn_ops.core.gpu import local_gpu
        from jax_cudnn_ops.tuning import comparison

        problem, call = sound_calls()["softmax"]
        comparison.compile_reference(problem, local_gpu().device).result()
        done, pool = threading.Event(), comparison._compilers()
        others = [pool.submit(done.wait, 20) for _ in range(pool._max_workers)]
        comparison.difference(problem, extension.plan(0, *call), local_gpu())
        done.set()
        result = all(each.result() for each in others)
    """)
