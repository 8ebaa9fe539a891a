import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

# Past this limit the kernel writes a part and then fails, as it does on a full disk.
LIMITED = """
import resource, sys
from jaxloop.commands.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop()),) * 2)
main()
"""


def python(*arguments, cwd=Path(__file__).parents[1]):
    """Runs a fresh interpreter, which must succeed, and returns its standard output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert "INFO:" not in result.stderr, "a log line was printed twice"
    return result.stdout


@contextmanager
def started(*arguments, **options):
    """A fresh interpreter that runs beside the test, and never outlives it."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process):
    """Its exit code, output and errors. A hang fails the test."""
    out, err = process.communicate(timeout=600)
    assert "Traceback" not in err, err
    return process.returncode, out, err


def wait_for_lines(path, count, process):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
