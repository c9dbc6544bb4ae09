"""mypy, on the packages that pyproject.toml names: the source, and not the tests."""

import subprocess
import sys

from book.tools.contents import ROOT


def test_the_source_has_no_type_errors():
    command = [sys.executable, "-m", "mypy", "--platform", "linux"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
