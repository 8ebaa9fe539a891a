import subprocess
import sys


def python(*arguments, cwd=None):
    """Runs a fresh interpreter, which must succeed, and returns its standard output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert "INFO:" not in result.stderr, "a log line was printed twice"
    return result.stdout
