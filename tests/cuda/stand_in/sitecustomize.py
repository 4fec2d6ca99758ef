"""With this folder on PYTHONPATH, a CPU build of torch finds simulated cards."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import simulated_cuda


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module
        spec.loader.exec_module = lambda torch: simulated_cuda.around_import(import_torch, torch)
        return spec


sys.meta_path.insert(0, TorchFinder())
# As on a machine that lacks them.
sys.modules.update(dict.fromkeys(os.environ.get("MISSING_MODULES", "").split()))
# Python runs only the first file of this name.
runpy.run_path(str(Path(__file__).parents[3] / "tools/startup/sitecustomize.py"))
