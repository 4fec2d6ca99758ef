"""Runs every benchmark, one at a time. Those that need a GPU say so and end."""

import subprocess
import sys

from benchmarks.page import benchmarks

failed = []
for name in benchmarks():
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
