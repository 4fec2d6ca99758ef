"""Makes the stand-in look installed, also to a process that is later given another `sys.path`."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from importlib.metadata import Distribution

RECORD = {
    "METADATA": "Metadata-Version: 2.1\nName: torch_npu\nVersion: 2.13.0\n",
    "entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:load\n",
    "top_level.txt": "torch_npu\n",
}


class StandIn(Distribution):
    def read_text(self, filename):
        return RECORD.get(filename)

    def locate_file(self, path):
        return os.path.join(os.path.dirname(__file__), path)

    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [self.locate_file("")]) if name == "torch_npu" else None

    def find_distributions(self, context):
        return [self] if context.name in (None, "torch_npu", "torch-npu") else []


sys.meta_path.insert(0, StandIn())
# Python runs only the first file of this name.
runpy.run_path(os.path.join(os.path.dirname(__file__), "../../../tools/startup/sitecustomize.py"))
