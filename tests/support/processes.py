"""For what only a fresh interpreter can show."""

import os
import subprocess
import sys


def run_python(script, **environment):
    """Runs `script` with this process's import path, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-P", "-c", script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
