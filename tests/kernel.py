"""A real Jupyter kernel, driven as a notebook's front end drives it."""

import queue
import re
import shutil
import textwrap
import time
from collections import defaultdict

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from dtrain_nb import Pool
from dtrain_nb.pool.transport.wire import private_folder

PATIENCE = 120


def eventually(condition):
    """Wait for `condition`. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def pool_with(variables):
    """A pool that starts with these environment variables, which later pools don't inherit."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return Pool()


def plain(text):
    """`text` without its colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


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
        return plain("\n".join(lines))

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
        self.folder = folder
        self._connect()

    def _connect(self):
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self._messages = defaultdict(list)

    def restart(self):
        """As Jupyter's menu does it: an interrupt, a request to end, and at last a kill."""
        self.client.stop_channels()
        self.manager.restart_kernel()
        self._connect()

    def collect(self):
        try:
            while True:
                message = self.client.get_iopub_msg(timeout=0)
                self._messages[message["parent_header"].get("msg_id")].append(message)
        except queue.Empty:
            pass

    def start(self, code, keyboard=False):
        code = textwrap.dedent(code).strip()
        request = self.client.execute(code, stop_on_error=False, allow_stdin=keyboard)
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

    def _reply_to(self, request):
        while (reply := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"][
            "msg_id"
        ] != request:
            pass
        self.collect()
        return reply["content"]

    def tab(self, code):
        """The last line of `code`, as each of Tab's offers would leave it."""
        reply = self._reply_to(self.client.complete(code))
        return [(code[: reply["cursor_start"]] + word).split("\n")[-1] for word in reply["matches"]]

    def shift_tab(self, code):
        return plain(self._reply_to(self.client.inspect(code))["data"].get("text/plain", ""))

    def pager(self, code):
        """What a cell such as `name?` shows."""
        pages = self._reply_to(self.client.execute(code))["payload"]
        return plain("".join(page["data"]["text/plain"] for page in pages))

    def prompt(self):
        """Wait until the kernel asks for a line, and return its prompt."""
        return self.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"]

    def type(self, *lines):
        """Answer the next prompts with `lines`, and return those prompts."""
        return [(self.prompt(), self.client.input(line))[0] for line in lines]

    def stop(self):
        self.manager.interrupt_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())
        shutil.rmtree(self._sockets)


@pytest.fixture(name="kernel")
def tidy_kernel(kernel):
    """The shared kernel, left without this test's background cell, variables and seeds."""
    kernel.run("_before = set(globals())")
    kernel.ranks("_held = set(globals())")
    yield kernel
    kernel.run("%dist_interrupt")
    kernel.start("%dist_wait").wait()
    kernel.run("[globals().pop(name) for name in set(globals()) - _before];")
    kernel.ranks("""
        [globals().pop(name) for name in set(globals()) - globals().get("_held", set(globals()))]
        torch.seed(), __import__("random").seed(), __import__("numpy").random.seed();
    """)
