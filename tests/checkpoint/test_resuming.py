"""What comes back from a checkpoint, in one plain process."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from dtrain_nb import Checkpointer, CheckpointError, ConfigError
from dtrain_nb.checkpoint.storage.tensors import DTYPES
from tests.checkpoint.helpers import Net, assert_same, contents, job, train


def round_trip(folder, old, new, **options):
    Checkpointer(folder, old, **options).save(1)
    assert Checkpointer(folder, new, **options).resume() == 1
    return new


def test_an_empty_folder_resumes_at_zero_and_changes_nothing(tmp_path):
    state = job()
    before = contents(state)
    assert Checkpointer(tmp_path / "new" / "run", state).resume() == 0
    assert_same(contents(state), before)


def test_values_keep_their_types(tmp_path):
    values = {
        "plain": [None, True, 3, 2**80, 0.1, -0.0, "é\n\ud800", [], {}, ()],
        "tuple": (0.9, (1, [2])),
        7: {1: "int", "1": "str", (1, 2): "tuple", None: 0, 0.5: 1},
        "odd": [float("inf"), float("-inf"), float("nan"), 1 + 2j, b"\0\xff"],
        "containers": [{3, "a"}, frozenset({1}), Counter({30: 2}), OrderedDict(b=1, a=2)],
        "stateful": [defaultdict(list, loss=[1.0]), deque([1, 2], maxlen=3)],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), Path("a/b")],
        "numpy": [np.float32(0.1), np.float64("inf"), np.bool_(True), np.arange(6).reshape(2, 3).T],
        "long": [[0.1] * 99 + [float("nan")], tuple(range(99)), [2**70] * 99, [1, 1.0] * 50],
        "flags": [True] * 99,
        "like a tag": {"tensor": "extra.tensors.0"},
        "one path": {1: torch.ones(1), "1": torch.zeros(1)},
        "tensors": [torch.arange(6).reshape(2, 3).to(dtype) for dtype in DTYPES.values()],
        "shapes": [
            torch.tensor(1.5),
            torch.zeros(0, 3),
            torch.eye(3)[:, 1],
            torch.ones(1).expand(4),
        ],
    }
    back = round_trip(tmp_path, {"extra": values}, {"extra": {"stale": 1}})["extra"]
    assert_same(back, values)
    assert back["stateful"][0]["new"] == [] and back["stateful"][1].maxlen == 3


def test_what_needs_pickle_is_refused_by_name(tmp_path):
    for value, reason in [
        (print, "is a builtin_function"),
        (nn.Linear(1, 1), "entry of its own"),
        (torch.ones(1, device="meta"), "meta device"),
        (torch.ones(1, dtype=torch.complex128), "complex128"),
        (torch.eye(2).to_sparse(), "sparse"),
    ]:
        with pytest.raises(CheckpointError, match=rf"extra\.deep\.0 .*{reason}"):
            Checkpointer(tmp_path, {"extra": {"deep": [value]}}).save(1)
    assert not list(tmp_path.iterdir())


def test_a_dict_is_filled_in_place_but_shared_memory_only_once(tmp_path):
    model, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    old = {
        "a": torch.ones(2),
        "b": torch.full((2,), 2.0),
        "best": torch.eye(2),
        "log": torch.ones(9),
    }
    zeros = torch.zeros(2)
    new = {"a": zeros, "b": zeros, "best": fresh.weight.detach(), "log": torch.zeros(0)}
    round_trip(tmp_path, {"model": model, "extra": old}, {"model": fresh, "extra": new})
    assert_same(new, old)
    assert new["a"] is zeros and fresh.weight.equal(model.weight)


def test_lists_dicts_and_views_inside_a_dict_stay_the_same_objects(tmp_path):
    old = {"log": {"losses": [0.5]}, "a": [1], "b": [2], "views": list(torch.arange(4.0).split(2))}
    losses, shared, flat = [], [], torch.zeros(4)
    new = {"log": {"losses": losses}, "a": shared, "b": shared, "views": list(flat.split(2))}
    round_trip(tmp_path, {"extra": old}, {"extra": new})
    assert_same(new, old)
    assert new["log"]["losses"] is losses and flat.tolist() == [0, 1, 2, 3]


def test_weights_in_another_memory_format(tmp_path):
    old, new = (nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last) for _ in range(2))
    round_trip(tmp_path, {"model": old}, {"model": new})
    assert new.weight.equal(old.weight) and not new.weight.is_contiguous()


def test_training_goes_on_bit_for_bit_with_every_generator(tmp_path):
    def go_on(state):
        return (
            contents(train(state, 3)),
            random.gauss(0, 1),
            np.random.randn(),
            state["scaler"].get_scale(),
        )

    old = train(job(), 2) | {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}
    random.gauss(0, 1), np.random.randn()  # each keeps a second value in hand
    Checkpointer(tmp_path, old).save(2)
    expected = go_on(old)
    new = job(seed=1) | {"scaler": torch.amp.GradScaler("cpu")}
    assert Checkpointer(tmp_path, new).resume() == 2
    assert_same(go_on(new), expected)


def test_optimizer_state_comes_back_while_gradients_are_pending(tmp_path):
    old, new = train(job()), job(seed=1)
    new["model"](torch.ones(1, 7)).backward()
    assert_same(contents(round_trip(tmp_path, old, new)), contents(old))
    assert len(new["optimizer"].state) == 6
    assert all(parameter.grad is None for parameter in new["model"].parameters())


def test_a_fresh_optimizer_takes_no_dummy_step(tmp_path):
    saved, resumed = job(), job(seed=1)
    round_trip(tmp_path, saved, resumed)
    assert not saved["optimizer"].state and not resumed["optimizer"].state
    results = []
    for state in (job(), saved, resumed):
        torch.manual_seed(5)
        results.append(contents(train(state)))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_a_parameter_that_had_no_gradient_gets_no_state(tmp_path):
    new = job(seed=1)
    new["model"].unused.sum().backward()
    new["optimizer"].step()
    round_trip(tmp_path, train(job()), new)
    assert new["model"].unused not in new["optimizer"].state


@pytest.mark.parametrize("kind", ["SGD", "Adafactor", "NAdam", "ASGD", "RMSprop", "Adagrad"])
def test_other_optimizers(tmp_path, kind):
    old = train(job(optimizer=getattr(torch.optim, kind)), 2)
    new = round_trip(tmp_path, old, job(seed=1, optimizer=getattr(torch.optim, kind)))
    assert_same(contents(new), contents(old))


def test_one_optimizer_over_two_modules_and_a_bare_parameter_in_any_order(tmp_path):
    def build(order):
        state = {
            "a": nn.Linear(2, 2),
            "b": nn.Linear(2, 2),
            "loss": {"scale": nn.Parameter(torch.rand(()))},
        }
        parameters = [*state["a"].parameters(), *state["b"].parameters(), state["loss"]["scale"]]
        return state | {"optimizer": torch.optim.AdamW(parameters[::order])}, parameters

    (old, trained), (new, fresh) = build(1), build(-1)
    (old["b"](old["a"](torch.randn(2))).sum() * old["loss"]["scale"]).backward()
    old["optimizer"].step()
    round_trip(tmp_path, old, new)
    for before, after in zip(trained, fresh, strict=True):
        assert_same(contents(after), contents(before))
        assert_same(new["optimizer"].state[after], old["optimizer"].state[before])


def test_moments_keep_their_dtype_and_the_optimizer_its_kernel(tmp_path):
    def build(**options):
        model = nn.Linear(2, 2).bfloat16()
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}

    old, moments = build(fused=True, lr=0.5), {"step": torch.tensor(1.0), "exp_avg": torch.rand(2)}
    old["optimizer"].state[old["model"].bias] = moments
    new = round_trip(tmp_path, old, build(foreach=True, lr=0.5))
    assert_same(new["optimizer"].state[new["model"].bias], moments)
    group = new["optimizer"].param_groups[0]
    assert (group["lr"], group["fused"], group["foreach"]) == (0.5, None, True)


def test_an_optimizer_with_a_loader_of_its_own_gets_numbered_state(tmp_path):
    class Own(torch.optim.AdamW):
        def load_state_dict(self, state):
            assert list(state["state"]) and all(type(key) is int for key in state["state"])
            super().load_state_dict(state)

    old = train(job(optimizer=Own))
    assert_same(contents(round_trip(tmp_path, old, job(seed=1, optimizer=Own))), contents(old))


def test_an_optimizer_whose_weights_would_not_be_saved_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="trains 7 parameters that no entry"):
        Checkpointer(tmp_path, {"optimizer": job()["optimizer"]}).save(1)


def test_wrappers_change_no_name(tmp_path):
    old, inner = Net(), Net()
    inner.blocks[0] = checkpoint_wrapper(inner.blocks[0])
    inner.blocks[1] = torch.compile(inner.blocks[1], backend="eager")
    wrapped = torch.compile(inner, backend="eager")
    states = [{"model": m, "optimizer": torch.optim.AdamW(m.parameters())} for m in (old, wrapped)]
    round_trip(tmp_path, *states)
    assert_same(contents(list(inner.parameters())), contents(list(old.parameters())))


def test_extra_state_and_state_that_a_module_makes_up(tmp_path):
    class Doubling(nn.Linear):
        notes = None

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, notes):
            self.notes = notes

    def build():
        model = Doubling(2, 2)
        model.register_state_dict_post_hook(lambda m, s, *_: s.update(bias=s["bias"].detach() * 2))
        model.register_load_state_dict_pre_hook(lambda m, s, *_: s.update(bias=s["bias"] / 2))
        return model

    old, new = build(), build()
    old.notes = {"seen": (1, torch.ones(3))}
    round_trip(tmp_path, {"model": old}, {"model": new})
    assert_same(new.notes, old.notes)
    assert new.bias.equal(old.bias)


def test_tied_weights_are_written_once_and_never_merged_in_silence(tmp_path):
    def build(tied):
        model = nn.Sequential(nn.Linear(300, 300, bias=False), nn.Linear(300, 300, bias=False))
        if tied:
            model[1].weight = model[0].weight
        return {"model": model}

    old = build(tied=True)
    untied = round_trip(tmp_path / "tied", old, build(tied=False))
    assert untied["model"][1].weight.equal(old["model"][0].weight)
    assert next(tmp_path.glob("tied/*/*.safetensors")).stat().st_size < 1.1 * 4 * 300**2
    one_name = {"model": {"0.weight": old["model"][0].weight.detach()}}
    assert_same(contents(round_trip(tmp_path / "once", one_name, build(tied=True))), contents(old))
    round_trip(tmp_path / "equal", untied, build(tied=True))
    with pytest.raises(CheckpointError, match=r"0\.weight and 1\.weight are tied here"):
        round_trip(tmp_path / "unequal", build(tied=False), build(tied=True))


MISMATCHES = {
    r"only in the checkpoint: head\.bias": lambda s: setattr(s["model"].head, "bias", None),
    r"not in the checkpoint: more": lambda s: s["model"].register_buffer("more", torch.ones(1)),
    r"scale \(saved float32 \(7,\), here float32 \(8,\)": lambda s: setattr(
        s["model"], "scale", torch.ones(8)
    ),
    r"head\.weight \(saved float32 \(1, 7\), here bfloat16": lambda s: s["model"].head.bfloat16(),
    r"holds 'scheduler', which the state lacks": lambda s: s.pop("scheduler"),
    r"lacks 'ema'.*only=\['model', 'optimizer', 'scheduler'\]": lambda s: s.update(ema={}),
    r"saved from AdamW, not SGD": lambda s: s.update(
        optimizer=torch.optim.SGD(s["model"].parameters())
    ),
    r"optimizer: only in the checkpoint: model\.unused": lambda s: (
        s["optimizer"].param_groups[0]["params"].pop(0)
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_nothing_is_loaded(tmp_path, message):
    Checkpointer(tmp_path, train(job())).save(1)
    new = job(seed=1)
    MISMATCHES[message](new)
    before, generator = contents(new), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(tmp_path, new).resume()
    assert_same(contents(new), before)
    assert torch.get_rng_state().equal(generator)


def test_only_loads_some_entries(tmp_path):
    old = train(job())
    Checkpointer(tmp_path, old).save(1)
    new = job(seed=1) | {"added": {"a": 1}}
    ckpt, generator = Checkpointer(tmp_path, new), torch.get_rng_state()
    assert ckpt.resume(only=["model"]) == 1
    assert_same(contents(new["model"]), contents(old["model"]))
    assert not new["optimizer"].state and torch.get_rng_state().equal(generator)
    with pytest.raises(ConfigError, match="Did you mean 'model'"):
        ckpt.resume(only=["modle"])


def test_state_that_an_object_refused_is_not_saved_until_a_resume_ends(tmp_path):
    class Picky:
        willing = False

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if not self.willing:
                raise ValueError("another dataset")

    state = job() | {"data": Picky()}
    ckpt = Checkpointer(tmp_path, state)
    ckpt.save(1)
    with pytest.raises(CheckpointError, match="half way: ValueError: another dataset"):
        ckpt.resume()
    for saver in (ckpt, Checkpointer(tmp_path, state)):
        with pytest.raises(CheckpointError, match="may mix two steps"):
            saver.save(2)
    state["data"].willing = True
    Checkpointer(tmp_path, state).resume()
    ckpt.resume()
    ckpt.save(2, blocking=True)
    assert ckpt.steps() == [1, 2]


def adapted(seed=0):
    state = job(seed, width=200)
    state["model"].blocks.requires_grad_(False)
    return state


def test_trainable_only_is_small_and_refuses_another_base(tmp_path):
    old = train(adapted())
    new = round_trip(tmp_path, old, adapted(), trainable_only=True)
    assert next(tmp_path.glob("*/*.safetensors")).stat().st_size < 4 * 200**2 / 4
    assert_same(contents(new), contents(old))

    other = adapted()
    other["model"].blocks[1].linear.weight[17, 3].view(torch.int32).add_(1)  # the last bit of one
    before = contents(other)
    with pytest.raises(
        CheckpointError, match=r"base model: model\.blocks\.1\.linear\.weight differ"
    ):
        Checkpointer(tmp_path, other).resume()
    assert_same(contents(other), before)


def test_trainable_only_keeps_what_was_trained_and_then_frozen(tmp_path):
    old = train(job())
    old["model"].head.requires_grad_(False)
    assert_same(contents(round_trip(tmp_path, old, job(), trainable_only=True)), contents(old))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: Checkpointer(f, nn.Linear(1, 1)), "state must be a dict"),
        (lambda f: Checkpointer(f, {"step": 3}), "can't be restored in place"),
        (lambda f: Checkpointer(f, {"a.b": {}}), "Invalid entry name"),
        (lambda f: Checkpointer("s3://bucket/run", {"a": {}}), "Mount the storage"),
        (lambda f: Checkpointer(f, {"a": {}}, keep=0), "keep=0"),
        (lambda f: Checkpointer(f, {"a": {}}, keep_best=1), "needs keep"),
        (lambda f: Checkpointer(f, {"a": {}}).save(-1), "step=-1"),
        (lambda f: Checkpointer(f, {"a": {}}).save(1.5), "step=1.5"),
        (lambda f: Checkpointer(f, {"a": {}}).save(1, metric="low"), "must be one number"),
        (lambda f: Checkpointer(f, {"a": {}}).resume(only=[]), "would load nothing"),
    ],
)
def test_bad_input_is_named(tmp_path, call, message):
    with pytest.raises(ConfigError, match=message):
        call(tmp_path)


def test_ranks_that_have_not_joined_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="init_distributed"):
        Checkpointer(tmp_path, job())


def test_trainable_only_keeps_what_froze_with_no_optimizer_state_to_show_for_it(tmp_path):
    def start():
        state = job(optimizer=torch.optim.SGD)
        state["model"].blocks[0].requires_grad_(False)
        return state, Checkpointer(tmp_path, state, keep=1, trainable_only=True)

    state, ckpt = start()
    train(state)
    ckpt.save(1, blocking=True)
    state["model"].head.requires_grad_(False)
    ckpt.save(2, blocking=True)
    for step in 2, 3:  # a resumed run must pass it on as well
        again, ckpt = start()
        again["model"].head.requires_grad_(False)
        assert ckpt.resume() == step
        assert_same(contents(again["model"]), contents(state["model"]))
        ckpt.save(step + 1, blocking=True)
