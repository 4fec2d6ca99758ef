"""MFU counts what the model needs, whatever recomputes it, and changes no step."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from dtrain_nb import FSDPConfig, Trainer, causal_lm_loss, fsdp_wrapper, make_loader
from dtrain_nb.metrics import logger
from dtrain_nb.runtime.internals.torch_tracing import FlopCounter
from dtrain_nb.training import step

WIDTH, INNER, LAYERS, VOCABULARY, LENGTH = 16, 48, 2, 40, 12


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, num_attention_heads=2, **sizes))


def palm_flops(rows):
    weights = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * INNER) + WIDTH * VOCABULARY
    return rows * LENGTH * (6 * weights + 12 * LAYERS * WIDTH * LENGTH)


@pytest.mark.parametrize("recompute", ["none", "full", "selective"])
def test_recomputation_is_left_out(pools, recompute):
    def run():
        model = fsdp_wrapper(llama(), FSDPConfig(mixed_precision_dtype=None, recompute=recompute))
        with FlopCounter() as counter:
            model(input_ids=torch.ones(3, LENGTH, dtype=torch.long)).logits.sum().backward()
        return counter.total

    assert pools(2).call(run) == pytest.approx([palm_flops(3)] * 2, rel=0.002)


def test_recomputation_inside_compiled_code_is_left_out():
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    mlp = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    run = torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False), backend=backend
    )
    with FlopCounter() as counter:
        run(torch.ones(5, 8, requires_grad=True)).sum().backward()
    assert compiled and counter.total == 6 * 5 * 128


def test_the_trainer_logs_tokens_and_mfu_of_all_ranks(pools):
    def run(peak):
        def loss_fn(model, batch):
            return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss

        rows = [{"input_ids": torch.arange(LENGTH), "attention_mask": torch.arange(LENGTH) < 9}] * 8
        model = fsdp_wrapper(llama(), FSDPConfig(mixed_precision_dtype=None, recompute="full"))
        optimizer, logged = torch.optim.AdamW(model.parameters()), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(step, "device_peak", lambda device: peak)  # we have no card
            patch.setattr(logger, "log", lambda step, **values: logged.append(values))
            losses = Trainer(model, optimizer, loss_fn, make_loader(rows, 4)).fit(2)["loss"]
        return losses, logged

    (plain, unknown), (counted, logged) = (pools(2).call(run, peak)[0] for peak in (None, 1e9))
    assert counted == plain and unknown[0]["mfu"] is None
    for values in logged:
        seconds = 4 / values["samples_per_second"]
        assert values["tokens_per_second"] * seconds == pytest.approx(4 * 9)
        assert values["mfu"] * seconds * 2e9 == pytest.approx(palm_flops(4), rel=0.002)


def test_the_ready_loss_counts_its_head_three_times():
    with FlopCounter() as counter:
        causal_lm_loss(llama(), {"input_ids": torch.ones(3, LENGTH, dtype=torch.long)})[
            0
        ].backward()
    assert counter.total == pytest.approx(
        palm_flops(3), rel=0.03
    )  # the last token predicts nothing
