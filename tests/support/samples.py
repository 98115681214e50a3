"""Prints a page's Python samples as one program. It imports nothing of ours, for .ci/packaging."""

import re
import sys
from pathlib import Path


def program_of(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", Path(page).read_text()))


if __name__ == "__main__":
    print(program_of(sys.argv[1]))
