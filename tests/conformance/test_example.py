import subprocess
import sys

from tests.harness import ROOT


def test_one_program_runs_on_every_backend(fleet):
    command = [sys.executable, ROOT / "examples/any_backend.py"]
    done = subprocess.run(command, env=fleet.env, capture_output=True, text=True)
    assert done.stdout == "welcomed ada@example.org\nrecorded nobody: not an address\n", done.stderr
