"""Each place where the library waits for a stream is needed: without it, its case here fails."""

import ast
import re
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import dtrain_nb as dt
from dtrain_nb import compat
from dtrain_nb.attention import agreement
from dtrain_nb.checkpoint.storage import files
from dtrain_nb.metrics.values import LoggedValues
from dtrain_nb.pool.recovery.repair import StepTracker
from dtrain_nb.pool.worker import profiler
from dtrain_nb.runtime.mesh import current_mesh
from tests import tiny
from tests.sharding.common import Homemade, fp32, homemade_inputs, loss_of, share, with_lora
from tests.sharding.test_branches import Reaching

PACKAGE = Path(dt.__file__).parent
WAIT = re.compile(r"(.*\.)?(_?synchronize|wait_event|wait_stream)")


def waits_in_the_library():
    """The file and line of each wait, by a name such as `files.copy.1` for the second in `copy`."""
    found = {}

    def visit(node, path, function):
        if isinstance(node, ast.FunctionDef):
            function = node.name
        elif isinstance(node, ast.Name | ast.Attribute) and WAIT.fullmatch(ast.unparse(node)):
            if not WAIT.fullmatch(function):  # else it only passes on its caller's wait
                name = f"{path.stem}.{function}"
                number = sum(other.startswith(f"{name}.") for other in found)
                found[f"{name}.{number}"] = str(path), node.lineno
            return
        for child in ast.iter_child_nodes(node):
            visit(child, path, function)

    for path in PACKAGE.rglob("*.py"):
        visit(ast.parse(path.read_text()), path, "")
    return found


class Removed:
    """A wait that does nothing when the code at `place` asks for it."""

    def __init__(self, place, stock):
        self.place, self.stock = place, stock

    def is_here(self):
        stack = traceback.walk_stack(None)
        return self.place in ((frame.f_code.co_filename, line) for frame, line in stack)

    def __call__(self, *args):
        return None if self.is_here() else self.stock(*args)

    def __get__(self, instance, owner):
        return (lambda *_: None) if self.is_here() else partial(self.stock, instance)


def fails_without(place, case, folder):
    case(folder / "with")
    stream, event = torch.cuda.Stream, torch.cuda.Event
    owners = [(stream, name) for name in ("wait_event", "wait_stream", "synchronize")]
    owners += [(event, "synchronize"), (torch.cuda, "synchronize")]
    with ExitStack() as patches:
        for owner, name in owners:
            patches.enter_context(patch.object(owner, name, Removed(place, getattr(owner, name))))
        try:
            case(folder / "without")
        except (Exception, pytest.fail.Exception) as error:
            return repr(error)
        finally:
            with suppress(RuntimeError):
                torch.cuda.synchronize()


def offloading(_):
    model = dt.fsdp_wrapper(Homemade(), fp32(recompute="offload"))
    loss_of(model, share(homemade_inputs())).backward()


def streaming(_):
    model = dt.fsdp_wrapper(with_lora("llama"), fp32(cpu_offload="frozen"))
    loss_of(model, share(tiny.inputs("llama"))).backward()


def stepping(_):
    model = dt.fsdp_wrapper(Homemade(), fp32())
    loss_of(model, share(homemade_inputs())).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def borrowing_a_weight(_):
    loss_of(dt.fsdp_wrapper(Reaching(), fp32()), share(homemade_inputs())).backward()


def after_a_failed_pass(_):
    def fail(module, args, output):
        output.register_hook(lambda _: 1 / 0)

    model, batch = dt.fsdp_wrapper(Homemade(), fp32()), share(homemade_inputs())
    with model.blocks[0].out.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        loss_of(model, batch).backward()
    with pytest.warns(UserWarning, match="backward of this model failed"):
        loss_of(model, batch).backward()


def different_batches(_):
    mesh, caller = current_mesh(sequence_size=2), torch.nn.Identity()
    for value in 0, dist.get_rank():
        agreement.require_one_batch(caller, {"x": torch.full((2,), value, device="cuda")}, mesh)
    with pytest.raises(dt.ConfigError, match="differ in x"):
        agreement.settle()


def logging(_):
    assert LoggedValues({"loss": torch.full((), 2.0, device="cuda")}).numbers() == {"loss": 2}


def on_a_side_stream(function):
    """The result of `function`, which a stream of the user's is still making."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        return function()


def ones():
    return on_a_side_stream(lambda: torch.ones(8, dtype=torch.uint8, device="cuda"))


def staging(_):
    stager, tensors = files.Stager(), [ones(), ones()]
    (buffer,) = stager.copy(tensors, tensors[0].device, later={0})
    assert buffer[8:].eq(1).all()
    stager.fill_gaps(tensors, tensors[0].device, later={0})
    assert buffer.eq(1).all()


def writing_through_a_window(_):
    tensor = ones()
    assert next(files.stream([tensor], tensor.device)).eq(1).all()


def resuming(folder):
    model = torch.nn.Linear(2, 2, device="cuda")
    checkpointer = dt.Checkpointer(folder, {"model": model})
    checkpointer.save(1, blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        model.bias.detach() + 1
    checkpointer.resume()


def recovering(_):
    watch = StepTracker.__new__(StepTracker)
    watch.device, tensor = torch.device("cuda", dist.get_rank()), ones()
    with patch("dtrain_nb.runtime.internals.fsdp_state.reset_step", return_value=False):
        watch.reset()
    tensor.zero_()


def profiling(_):
    # torch's profiler needs CUPTI for a card.
    stubs = {"_events_of": lambda _: [], "summarize": lambda *_: ({}, {})}
    with patch("torch.profiler.profile"), patch.multiple(profiler, **stubs):
        profiler.profile(lambda: torch.ones(1, device="cuda"), dt.init_distributed(), False)
    assert torch.cuda.current_stream().query()


def recording_a_stream(_):
    tensor = ones()
    with compat.patch_npu_record_stream():
        tensor.record_stream(torch.cuda.current_stream())
    tensor.zero_()


CASES = {
    "offload.__init__.0": offloading,
    "offload.wait.0": offloading,
    "fsdp_state.reading_from.0": streaming,
    "fsdp_state.reset_step.0": after_a_failed_pass,
    "gradients.settle.0": stepping,
    "calls._on_gradient.0": borrowing_a_weight,
    "agreement.require_one_batch.0": different_batches,
    "values.numbers.0": logging,
    "files.copy.0": staging,
    "files.copy.1": staging,
    "files.fill_gaps.0": staging,
    "files.stream.0": writing_through_a_window,
    "files.stream.1": writing_through_a_window,
    "resuming.load_state.0": resuming,
    "repair.reset.0": recovering,
    "profiler.profile.0": profiling,
    "script_helpers.record_stream.0": recording_a_stream,
}


@pytest.fixture(scope="module")
def places():
    return waits_in_the_library()


def test_every_wait_has_a_case(places):
    assert places.keys() == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_case_fails_without_its_wait(cards, places, tmp_path, name):
    assert all(cards.call(fails_without, places[name], CASES[name], tmp_path))
