"""Freeing deleted models, and the report of what holds the memory."""

import pytest
import torch

from dtrain_nb import RankError
from dtrain_nb.pool.worker.memory import explain_out_of_memory
from dtrain_nb.runtime import devices
from tests.kernel import tidy_kernel  # noqa: F401

TRAIN = """
import gc, weakref
from dtrain_nb import Trainer, fsdp_wrapper, make_loader
def trained():
    model = fsdp_wrapper(torch.nn.Sequential(torch.nn.Linear(1024, 1024)))
    data = make_loader([{"x": torch.ones(1024)}] * 2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = Trainer(model, optimizer, lambda model, batch: model(batch["x"]).mean(), data)
    trainer.fit(1)
    return trainer, model
trainer, model = trained()
watched = weakref.ref(model[0].weight._local_tensor)
"""


@pytest.mark.parametrize(
    "cells",
    [
        ["del trainer, model\nassert watched() is None"],
        ["for _ in range(1):\n    del model\n    del trainer\n    assert watched() is None"],
        ["model = None", "trainer = 3", "assert watched() is None"],
        ["runs = {'a': trainer}; del trainer, model", "del runs['a']; assert watched() is None"],
    ],
)
def test_a_model_that_is_let_go_is_freed_without_the_users_collection(kernel, cells):
    kernel.ranks(TRAIN + "gc.disable()")
    try:
        for cell in cells:
            kernel.ranks(cell)
    finally:
        kernel.ranks("gc.enable()")


def test_an_ordinary_cell_frees_the_kernels_model(kernel):
    kernel.run("""
        import gc, weakref
        own = torch.nn.Linear(2, 2)
        own.cycle, its_weight = [own], weakref.ref(own.weight)
    """)
    kernel.run("gc.disable(); del own")
    kernel.run("freed = its_weight() is None; gc.enable(); del its_weight; assert freed")


def test_other_deletions_start_no_collection(kernel):
    kernel.ranks(TRAIN)
    kernel.ranks("""
        before = gc.get_stats()[2]["collections"]
        for _ in range(5):
            batch = {"x": torch.ones(2)}
            del batch
        assert gc.get_stats()[2]["collections"] == before
    """)
    assert "NameError" in kernel.fail("%%distributed\ndel never_bound").error


def test_running_out_names_this_ranks_shards(kernel):
    kernel.ranks(TRAIN + "forgotten = [torch.ones(2**22)]")
    kernel.ranks("half_built = object.__new__(torch.nn.Linear)")
    error = kernel.fail("%%distributed\ntorch.empty(2**50)").error
    assert "16.0 MiB  tensors in `forgotten`" in error and "grad_accumulation" in error
    assert "2.0 MiB  trained weights in `model`" in error
    assert "4.0 MiB  optimizer state in `trainer`" in error


def test_a_cards_totals_choose_the_advice(monkeypatch):
    """There is no card here, so its allocator's figures are made up."""

    class Card:
        memory_allocated = staticmethod(lambda _: 2 << 30)
        memory_reserved = staticmethod(lambda _: 3 << 30)
        mem_get_info = staticmethod(lambda _: (0, 24 << 30))

    monkeypatch.setattr(devices, "device_module", lambda _: Card)
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has")
    report = explain_out_of_memory(error, {}, torch.device("cuda", 0))
    assert "20.00 GiB  other processes" in report and "Try ending other processes" in report
    assert "2.00 GiB  activations" in report and "512.0 MiB  asked for" in report
    assert explain_out_of_memory(RuntimeError("shapes differ"), {}, torch.device("cpu")) == ""


@pytest.mark.gpu
def test_running_out_on_a_card(pools):
    pool = pools(2, "cuda")
    pool.run("base = torch.nn.Linear(4096, 4096, device=device).requires_grad_(False)")
    with pytest.raises(RankError, match="frozen weights in `base`"):
        pool.run("torch.empty(2**40, device=device)")
