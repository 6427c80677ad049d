"""`compare --plot`. scripts/check_extras.py runs this with only `plot` installed."""

import subprocess
import sys
from pathlib import Path

command = [sys.executable, "-m", "jaxquant", "compare", "HuggingFaceTB/SmolLM2-135M-Instruct"]
options = "--text", __file__, "--scheme", "fp8", "--max-tokens", "16", "--plot", "plot.png"
subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
