"""A real Jupyter kernel, driven as a notebook's front end drives it."""

import queue
import re
import shutil
import textwrap
import time
from collections import defaultdict

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from dtrain_nb.pool.doors import private_folder

PATIENCE = 120


def eventually(condition):
    """Wait for `condition`. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Cell:
    """One request to a kernel, and all that has come back for it."""

    def __init__(self, kernel, messages):
        self.kernel, self.messages = kernel, messages

    def of(self, *kinds):
        self.kernel.collect()
        return [m["content"] for m in self.messages if m["msg_type"] in kinds]

    @property
    def text(self):
        return "".join(content["text"] for content in self.of("stream"))

    @property
    def displays(self):
        return [content["data"] for content in self.of("display_data", "execute_result")]

    @property
    def error(self):
        lines = [line for content in self.of("error") for line in content["traceback"]]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))

    @property
    def done(self):
        return any(content["execution_state"] == "idle" for content in self.of("status"))

    def wait(self):
        eventually(lambda: self.done)
        return self

    def until(self, text):
        eventually(lambda: text in self.text)
        return self


class Kernel:
    def __init__(self, folder, **options):
        self._sockets = private_folder()
        specs = KernelSpecManager(kernel_dirs=[])
        address = {"transport": "ipc", "ip": f"{self._sockets}/kernel"}
        self.manager = KernelManager(kernel_name="python3", kernel_spec_manager=specs, **address)
        self.manager.start_kernel(cwd=str(folder), **options)
        self.folder, self.pid = folder, self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self._messages = defaultdict(list)

    def collect(self):
        try:
            while True:
                message = self.client.get_iopub_msg(timeout=0)
                self._messages[message["parent_header"].get("msg_id")].append(message)
        except queue.Empty:
            pass

    def start(self, code):
        request = self.client.execute(textwrap.dedent(code).strip(), stop_on_error=False)
        return Cell(self, self._messages[request])

    def run(self, code):
        cell = self.start(code).wait()
        assert not cell.error, cell.error
        return cell

    def fail(self, code):
        cell = self.start(code).wait()
        assert cell.error, f"no error, but: {cell.text}"
        return cell

    def ranks(self, code, options=""):
        return self.run(f"%%distributed {options}\n{textwrap.dedent(code).strip()}")

    def stop(self):
        self.manager.interrupt_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())
        shutil.rmtree(self._sockets)
