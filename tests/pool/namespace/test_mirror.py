"""Distributed cells see the notebook, and nothing is overwritten by surprise."""

import pytest


def test_modules_functions_classes_and_values_are_there(kernel):
    (kernel.folder / "beside.py").write_text("ANSWER = 42")
    kernel.run("""
        import xml.dom.minidom, beside, dataclasses, enum
        import numpy as np
        class Mode(enum.Enum):
            FAST = 1
        @dataclasses.dataclass
        class Settings:
            mode: Mode = Mode.FAST
            def scaled(self): return factor * table.sum()
        def factorial(n): return n * factorial(n - 1) if n else 1
        factor, table, settings = 2, np.arange(4), Settings()
    """)
    kernel.ranks("""
        assert xml.dom.minidom.parseString("<a/>") and beside.ANSWER == 42
        assert settings.scaled() == 12 and isinstance(settings, Settings)
        assert settings.mode is Mode.FAST and factorial(4) == 24
    """)
    assert kernel.ranks("assert settings.scaled() == 12").text == ""


def test_edits_take_effect_even_behind_a_function_of_the_ranks(kernel):
    kernel.run("rate = 1\ndef shifted(): return rate + 1\nclass Config: depth = 1")
    kernel.ranks("def later(): return shifted() * rate * Config.depth\nassert later() == 2")
    kernel.run("rate = 3")
    kernel.ranks("assert later() == 12")
    kernel.run("def shifted(): return 0.5\nConfig.depth = 2")
    kernel.ranks("assert later() == 3")


def test_an_edit_in_place_takes_effect(kernel):
    kernel.run("options = {'lr': 1}; weights = torch.zeros(2)")
    kernel.ranks("assert options['lr'] == 1 and weights.sum() == 0")
    kernel.run("options['lr'] = 2; weights += 1")
    kernel.ranks("assert options['lr'] == 2 and weights.sum() == 2")


def test_a_sent_function_looks_up_its_globals_on_the_rank(kernel):
    kernel.run("def whoami(): return rank, made_there")
    kernel.ranks("made_there = 'x'\nassert whoami() == (rank, 'x')")


BUILD = "torch.manual_seed(0); net = torch.nn.Linear(2, 1)"
TRAINED = "assert net.bias.item() == 7"


def test_a_model_in_training_is_not_overwritten(kernel):
    kernel.run(BUILD)
    kernel.ranks("net.bias.data.fill_(7);")
    assert kernel.ranks(TRAINED).text == ""
    kernel.run("net.eval()")
    for _ in range(2):  # running the cell again wipes its output, so it must say so again
        assert "%dist_push net" in kernel.ranks(TRAINED).text
    kernel.run(BUILD)
    assert "replaces" in kernel.ranks("assert net.bias.item() != 7").text


@pytest.mark.parametrize(
    "prepare",
    [
        "wrapped = again",
        "wrapped = again = again.to(device)",
        "wrapped = again = torch.nn.parallel.DistributedDataParallel(again)",
        "from torch.distributed import fsdp; wrapped = again = fsdp.fully_shard(again)",
        "from accelerate import Accelerator\n"
        "again, sgd = Accelerator().prepare(again, sgd); wrapped = again",
    ],
)
def test_run_all_trains_the_model_that_the_notebook_has_built(kernel, prepare):
    step = "sgd.zero_grad(); {0}(torch.ones({1})).square().sum().backward(); sgd.step()"
    for width in 2, 3, 3:
        kernel.run(f"""
            import copy; torch.manual_seed(0)
            again = torch.nn.Linear({width}, 2); alone = copy.deepcopy(again)
            sgd = torch.optim.SGD(alone.parameters(), lr=0.1); {step.format("alone", width)}
            sgd = torch.optim.SGD(again.parameters(), lr=0.1)
        """)
        kernel.ranks(prepare)
        kernel.ranks(f"""
            {step.format("wrapped", width)}
            torch.testing.assert_close(wrapped(torch.ones({width})), alone(torch.ones({width})))
        """)


def test_binding_the_same_model_again_leaves_the_ranks_wrapper(kernel):
    kernel.run("wrapper = torch.nn.Linear(1, 1)")
    kernel.ranks("wrapper = torch.nn.Sequential(wrapper)")
    kernel.run("wrapper = wrapper.cpu()")
    assert "%dist_push wrapper" in kernel.ranks("assert len(wrapper) == 1").text


def test_a_model_that_the_ranks_made_or_trained_survives_the_notebooks_name(kernel):
    kernel.ranks("made = torch.nn.Linear(5, 1)")
    kernel.run("made = 'a pipeline for sampling'")
    assert "%dist_push made" in kernel.ranks("assert made.in_features == 5").text
    kernel.ranks("made = made")
    assert kernel.ranks("assert made.in_features == 5").text == ""
    kernel.run("made = torch.nn.Linear(1, 1)")
    assert "%dist_push made" in kernel.ranks("assert made.in_features == 5").text
    kernel.run("lent = torch.nn.Linear(6, 1)")
    kernel.ranks("lent.bias.data.fill_(7);")
    kernel.run("del lent")
    assert kernel.ranks("pass").text == ""
    assert "`lent` on the ranks" in kernel.ranks("assert lent.bias == 7").text


def test_each_rank_keeps_its_own_device(kernel):
    kernel.run("device = 'for plotting'; import torch.distributed as dist")
    text = kernel.ranks("assert device.type == 'cpu' and dist.get_rank() == rank").text
    assert "its own `device`" in text and "`dist`" not in text
    assert kernel.ranks("assert device.type == 'cpu'").text == ""
    kernel.run("del device")


def test_rerunning_a_cell_resets_a_plain_value(kernel):
    for _ in range(2):
        kernel.run("seen = []")
        kernel.ranks("seen.append(1); assert seen == [1]")


def test_the_later_binding_wins(kernel):
    kernel.run("width = 1")
    kernel.ranks("width = width")
    assert kernel.ranks("assert width == 1").text == ""
    kernel.run("width = 2")
    kernel.ranks("%time assert width == 2")
    kernel.ranks("width = 5")
    assert kernel.ranks("assert width == 5").text == ""
    kernel.run("%dist_push width")
    kernel.ranks("assert width == 2")
    kernel.run("width = 3")
    kernel.ranks("assert width == 3")


def test_a_name_bound_on_one_rank_comes_from_the_notebook_on_the_other(kernel):
    kernel.run("level = 'notebook'")
    kernel.ranks("if rank == 0:\n    level = 'own'\nassert level == ['own', 'notebook'][rank]")
    kernel.run("level = 'edited'")
    kernel.ranks("assert level == 'edited'")


def test_a_pulled_value_is_not_sent_back(kernel):
    kernel.run("counts = [0]")
    kernel.ranks("counts[0] += rank + 1")
    kernel.run("%dist_pull counts\nassert counts == [1]")
    assert kernel.ranks("assert counts == [rank + 1]").text == ""


def test_an_optimizer_sent_later_trains_the_ranks_model(kernel):
    kernel.run("lin = torch.nn.Linear(1, 1); sgd = torch.optim.SGD(lin.parameters(), lr=1)")
    step = """
        sgd.zero_grad(); before = lin.bias.item()
        lin(torch.ones(1)).backward(); sgd.step()
        assert abs(lin.bias.item() - (before - 1)) < 1e-6
    """
    kernel.ranks("lin = lin.to(device)")
    kernel.ranks(step)
    assert "`sgd` on the ranks has the parameters of the old" in kernel.run("%dist_push lin").text
    kernel.run("%dist_push sgd")
    kernel.ranks(step)
    kernel.run("%dist_pull lin\nsgd = torch.optim.SGD(lin.parameters(), lr=1)")
    kernel.ranks(step)


SEEDED = """
torch.manual_seed(0)
nets = {{"g": torch.nn.Linear(1, 1)}}
opt = torch.optim.SGD(nets["g"].parameters(), lr={lr})
decay = torch.optim.lr_scheduler.StepLR(opt, 1, gamma=1)
"""


def test_rerunning_a_seeded_cell_keeps_model_optimizer_and_schedule_together(kernel):
    for lr in 1, 1, 2:
        kernel.run(SEEDED.format(lr=lr))
        kernel.ranks(f"""
            first = nets["g"].bias.item()
            opt.zero_grad(); nets["g"](torch.ones(1)).backward(); opt.step(); decay.step()
            assert decay.optimizer is opt
            assert abs(first - nets["g"].bias.item() - {lr}) < 1e-5
        """)


def test_the_notebooks_optimizer_trains_a_model_that_the_ranks_sharded(kernel):
    kernel.run("wide = torch.nn.Linear(2, 2); adam = torch.optim.Adam(wide.parameters())")
    kernel.ranks("from torch.distributed.fsdp import fully_shard\nwide = fully_shard(wide)")
    kernel.ranks("assert adam.param_groups[0]['params'][0] is wide.weight")


def test_an_edit_is_not_lost_to_a_cell_that_did_not_bind_the_name(kernel):
    kernel.run("due = 1")
    kernel.ranks("assert due == 1")
    kernel.run("due = 2")
    kernel.fail("%%distributed\n1 / 0; due = 3")
    kernel.run("%%rank 0\ndue = 4")
    kernel.ranks("assert due == [4, 2][rank]")


def test_reloaded_modules_and_cached_functions(kernel):
    kernel.run("import functools\n@functools.cache\ndef twice(x): return 2 * answer() * x")
    for x, value in enumerate([1, 222], start=1):
        (kernel.folder / "edited.py").write_text(f"def answer(): return {value}")
        kernel.run("import edited, importlib; importlib.reload(edited); from edited import answer")
        kernel.ranks(f"assert edited.answer() == {value} and twice({x}) == {2 * value * x}")


def test_what_cannot_be_sent_is_named(kernel):
    kernel.run("guard = threading.Lock()\ndef guarded(): return guard")
    assert "`guard` can't be sent" in kernel.fail("%%distributed\nguard.acquire()").error
    assert "`guard` can't be sent" in kernel.fail("%%distributed\nguarded()").error
    assert "`guard` can't be sent" in kernel.fail("%dist_push guard").error
    assert "no variable called absent" in kernel.fail("%dist_push absent").error
    kernel.ranks("guard = 'their own'\nassert guarded() == guard")


def test_nothing_comes_back_but_by_pull(kernel):
    kernel.ranks("only_there = rank * 10\nstream = (x for x in [])")
    kernel.run("assert 'only_there' not in globals()")
    kernel.run("%dist_pull only_there --rank 1\nassert only_there == 10")
    kernel.run("%dist_pull only_there --all\nassert only_there == [0, 10]")
    assert "'nowhere' is not defined" in kernel.fail("%dist_pull nowhere").error
    assert "`stream` can't be sent" in kernel.fail("%dist_pull stream").error


def test_pull_gives_sharded_tensors_whole(kernel):
    kernel.ranks("""
        from torch.distributed.fsdp import fully_shard
        sharded = torch.nn.Linear(2, 3)
        sharded.weight.data = torch.arange(6.0).view(3, 2)
        state = fully_shard(sharded).state_dict()
    """)
    kernel.run("""
        %dist_pull state --rank 1
        assert type(state["weight"]) is torch.Tensor
        assert state["weight"].flatten().tolist() == [0, 1, 2, 3, 4, 5]
    """)
    assert "state_dict()" in kernel.fail("%dist_pull sharded").error


def test_a_pulled_instance_is_of_the_notebooks_class(kernel):
    kernel.run("class Result:\n    def unit(self): return UNIT\nUNIT = 'm'")
    kernel.ranks("result = Result()")
    kernel.run("%dist_pull result\nUNIT = 's'")
    kernel.run("assert type(result) is Result and result.unit() == 's'")


def test_tensors_of_every_kind_survive_the_round_trip(kernel):
    kernel.run("""
        grid = torch.arange(12.0).view(3, 4)
        sent = [
            grid.T, grid[1:, ::2], grid[1, 2], grid[:1, 3], grid[:0], grid.bfloat16(), grid > 3,
            (grid * 1j).conj(), grid.clone().requires_grad_(), torch.ones(1).expand(5),
            torch.nn.Parameter(grid), grid.to_sparse(),
        ]
    """)
    kernel.ranks("echo = sent")
    kernel.run("""
        %dist_pull echo
        for there, here in zip(echo, sent, strict=True):
            torch.testing.assert_close(there, here, rtol=0, atol=0)
            assert (type(there), there.requires_grad) == (type(here), here.requires_grad)
    """)


def test_ranks_follow_the_kernels_folder_and_path(kernel):
    (kernel.folder / "lib").mkdir()
    (kernel.folder / "lib/far.py").write_text("NAME = 'far'")
    kernel.run("import sys; sys.path.append('lib')")
    kernel.ranks("import far; assert far.NAME == 'far'")
