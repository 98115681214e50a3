"""The examples, run as a user runs them."""

import os
import re

from skimage import io

from support import ON_GPU, ROOT, python


def example(name, tmp_path, *arguments):
    program = (
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')"
    )
    return python(program, *arguments, JAX_CUDNN_OPS_CACHE_DIR=tmp_path, JAX_CUDNN_OPS_STRICT=1)


def test_the_unet_learns_to_denoise(tmp_path):
    printed = example("denoise.py", tmp_path, "--steps", 100, "--output", tmp_path / "picture.png")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    before, after = map(
        float, re.search(r"([\d.]+) dB before, ([\d.]+) dB after", printed).groups()
    )
    assert losses[-1] < losses[0] / 2
    assert after > before + 3
    assert io.imread(tmp_path / "picture.png").shape == (296, 3 * 448, 3)
    assert int(re.search(r"Ours: (\d+) calls", printed)[1]) >= 10
    assert ("both sides are lax" in printed.lower()) != ON_GPU
    assert float(re.search(r"difference: ([^,\s]+)", printed)[1]) < 0.05


def test_pretrained_resnet_matches_pytorch(tmp_path):
    # For machines that cannot reach Hugging Face.
    weights = os.environ.get("RESNET18_WEIGHTS")
    printed = example("resnet18.py", tmp_path, *(["--weights", weights] if weights else []))
    assert "Egyptian cat" in printed.splitlines()[0]
