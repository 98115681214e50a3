"""Runs each Python sample of a page by itself. It imports nothing of ours, for .ci/packaging."""

import re
import subprocess
import sys
from pathlib import Path


def samples_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", Path(page).read_text())


if __name__ == "__main__":
    for sample in samples_of(sys.argv[1]):
        subprocess.run([sys.executable, "-c", sample], check=True)
