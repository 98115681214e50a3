"""Runs timm's pretrained ResNet-18 on `nn`, from unchanged weights, and compares with PyTorch."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from skimage import data

from jax_cudnn_ops import nn

MODEL = "timm/resnet18.a1_in1k"
TOLERANCE = 1e-3


def resnet18(weights: Mapping[str, jax.Array], images: jax.Array) -> jax.Array:
    def layer(
        x: jax.Array,
        conv: str,
        norm: str,
        stride: int,
        relu: bool = True,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        # At inference a batch norm is a scale and a shift, which fold into the convolution.
        scale = weights[f"{norm}.weight"] * jax.lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        kernel = weights[f"{conv}.weight"] * scale[:, None, None, None]
        activation = "relu" if relu else None
        return nn.conv(
            x, kernel, bias, stride, kernel.shape[-1] // 2, activation=activation, residual=residual
        )

    x = nn.max_pool(layer(images, "conv1", "bn1", 2), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            shortcut, stride = (
                layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, relu=False),
                2,
            )
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride)
        x = layer(x, f"{block}.conv2", f"{block}.bn2", 1, residual=shortcut)
    return nn.adaptive_avg_pool(x, 1)[:, :, 0, 0] @ weights["fc.weight"].T + weights["fc.bias"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help=f"a copy of {MODEL}'s model.safetensors")
    path = parser.parse_args().weights or hf_hub_download(MODEL, "model.safetensors")
    weights = load_file(path)

    model = timm.create_model(MODEL.removeprefix("timm/")).eval()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = prepare(Image.fromarray(data.chelsea()))[None]
    with torch.no_grad():
        expected = model(image)[0].numpy()

    # PyTorch ran in full f32 on the CPU, so TF32 is switched off here.
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(resnet18)(weights, image.numpy())[0]

    probabilities, labels = np.asarray(nn.softmax(logits)), timm.data.ImageNetInfo()
    for index in np.argsort(-probabilities)[:3]:
        print(f"{probabilities[index]:6.1%}  {labels.index_to_description(int(index))}")
    difference = np.abs(logits - expected).max()
    device = jax.devices()[0].device_kind
    print(f"On {device}, the logits differ from PyTorch's by at most {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"That is above the tolerance of {TOLERANCE}.")


if __name__ == "__main__":
    main()
