"""NumPy in cuDNN's place. Each function reads a call's attributes, and computes in float64."""

import numpy as np

ACTIVATIONS = {
    "relu": (lambda x: np.maximum(x, 0), lambda y: ~(y <= 0)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y * y),
}


def _channels_first(attributes, name, flat):
    shape = attributes[name]
    if not attributes["channels_last"]:
        return flat.reshape(shape)
    return np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def _as_stored(attributes, array):
    return np.moveaxis(array, 1, -1) if attributes["channels_last"] else array


def _taps(attributes, window, dilation, low):
    """Each tap, with the slices of the image and of the output that it ties."""

    def tied(inputs, outputs, stride, tap, spacing, before):
        reads = np.arange(outputs) * stride + tap * spacing - before
        live = np.flatnonzero((reads >= 0) & (reads < inputs))
        if not live.size:
            return slice(0), slice(0)
        return slice(reads[live[0]], reads[live[-1]] + 1, stride), slice(live[0], live[-1] + 1)

    sizes = attributes["image"][2:], attributes["output"][2:], attributes["stride"]
    for tap in np.ndindex(*window):
        of_image, of_output = zip(*map(tied, *sizes, tap, dilation, low))
        yield tap, (..., *of_image), (..., *of_output)


def convolution(attributes, first, second, *addends):
    kind = attributes["kind"]
    *given, result = {
        "forward": ("image", "filter", "output"),
        "input_gradient": ("output", "filter", "image"),
        "kernel_gradient": ("image", "output", "filter"),
    }[kind]
    tensors = {n: _channels_first(attributes, n, a) for n, a in zip(given, (first, second))}
    tensors[result] = np.zeros(attributes[result])
    groups = attributes["image"][1] // attributes["filter"][1]
    x, y = (
        tensors[n].reshape(len(tensors[n]), groups, -1, *attributes[n][2:])
        for n in ("image", "output")
    )
    w = tensors["filter"].reshape(groups, -1, *attributes["filter"][1:])
    axes = "dhw"[: w.ndim - 3]
    fast = {"optimize": x.size > 10_000}
    for tap, of_x, of_y in _taps(
        attributes, w.shape[3:], attributes["dilation"], attributes["low"]
    ):
        if kind == "forward":
            y[of_y] += np.einsum(f"ngc{axes},gfc->ngf{axes}", x[of_x], w[..., *tap], **fast)
        elif kind == "input_gradient":
            x[of_x] += np.einsum(f"ngf{axes},gfc->ngc{axes}", y[of_y], w[..., *tap], **fast)
        else:
            w[..., *tap] = np.einsum(f"ngc{axes},ngf{axes}->gfc", x[of_x], y[of_y], **fast)
    value = tensors[result]
    if attributes["bias"]:
        value = value + addends[0].reshape(-1, *[1] * len(axes))
    if attributes["residual"]:
        value = value + _channels_first(attributes, "output", addends[-1])
    if "activation" in attributes:
        value = ACTIVATIONS[attributes["activation"]][0](value)
    return _as_stored(attributes, value)


def pooling(attributes, *operands):
    window, is_gradient = attributes["window"], attributes["gradient"]
    taps = list(_taps(attributes, window, [1] * len(window), attributes["padding"]))
    dy = _channels_first(attributes, "output", operands[-1]) if is_gradient else None
    dx, y = np.zeros(attributes["image"]), np.zeros(attributes["output"])
    if attributes["mode"] == "max":
        x, winners = _channels_first(attributes, "image", operands[0]), np.full(y.shape, -1)
        for number, (_, of_x, of_y) in enumerate(taps):
            wins = (x[of_x] > y[of_y]) | np.isnan(x[of_x]) | (winners[of_y] < 0)
            y[of_y] = np.where(wins, x[of_x], y[of_y])
            winners[of_y] = np.where(wins, number, winners[of_y])
        for number, (_, of_x, of_y) in enumerate(taps if is_gradient else ()):
            dx[of_x] += np.where(winners[of_y] == number, dy[of_y], 0)
        return _as_stored(attributes, dx if is_gradient else y)
    counts = np.zeros(y.shape)
    for *_, of_y in taps:
        counts[of_y] += 1
    counts = counts if attributes["mode"] == "average" else np.full(y.shape, len(taps))
    for _, of_x, of_y in taps:
        if is_gradient:
            dx[of_x] += dy[of_y] / counts[of_y]
        else:
            y[of_y] += _channels_first(attributes, "image", operands[0])[of_x] / counts[of_y]
    return _as_stored(attributes, dx if is_gradient else y)


def activation(attributes, first, dy=None):
    function, slope = ACTIVATIONS[attributes["function"]]
    return slope(first) * dy if attributes["gradient"] else function(first)


def softmax(attributes, *operands):
    first, *dy = (operand.reshape(attributes["shape"]) for operand in operands)
    is_log = attributes["function"] == "log_softmax"
    if not attributes["gradient"]:
        logarithm = first - np.logaddexp.reduce(first, 1, keepdims=True)
        return logarithm if is_log else np.exp(logarithm)
    if is_log:
        return dy[0] - np.exp(first) * dy[0].sum(1, keepdims=True)
    return first * (dy[0] - (first * dy[0]).sum(1, keepdims=True))


def lrn(attributes, *operands):
    x, *rest = (operand.reshape(attributes["shape"]) for operand in operands)
    size, alpha, beta, k = (attributes[name] for name in ("size", "alpha", "beta", "k"))
    ahead = np.arange(x.shape[1])[None] - np.arange(x.shape[1])[:, None]
    neighbours = (-((size - 1) // 2) <= ahead) & (ahead <= size // 2)
    scale = k + alpha / size * np.einsum("ij,njab->niab", neighbours, x * x)
    if not attributes["gradient"]:
        return x * scale**-beta
    y, dy = rest
    spread = np.einsum("ij,niab->njab", neighbours, dy * y / scale)
    return dy * scale**-beta - 2 * alpha * beta / size * x * spread
