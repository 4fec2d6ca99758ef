"""What a notebook is told after a rank's error."""

import pytest

from tests.kernel import tidy_kernel  # noqa: F401
from tests.pool.recovery.test_recovery import fail


@pytest.mark.parametrize("code", ["exit()", "quit()", "if rank: exit(3)\ndist.barrier()"])
def test_exit_ends_the_cell_and_nothing_else(kernel, code):
    error = kernel.fail(f"%%distributed\nkept = 1\n{code}\nkept = 0").error
    assert "raised SystemExit" in error
    kernel.ranks("assert kept")


def test_an_error_offers_the_debugger_where_it_can_be_opened(kernel, pools):
    error = kernel.fail("%%distributed\ndef work(size): 1 / (size - 7)\nwork(6 + rank)").error
    assert error.count("%dist_debug") == 1
    session = kernel.start("%dist_debug", keyboard=True)
    kernel.type("p size * 6", "q")
    assert "42" in session.wait().text
    assert "%dist_debug" not in kernel.fail("%dist_pull missing").error
    assert "%dist_debug" not in kernel.fail("%%distributed\n1 +* 2").error
    assert "%dist_debug" not in str(fail(pools(2), "1 / 0"))


TRAINERS = """
import accelerate, transformers
from unittest import mock
from dtrain_nb import FSDPConfig, Trainer, load_sharded, make_loader

config = transformers.LlamaConfig(
    vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
)
if rank == 0:
    transformers.LlamaForCausalLM(config).save_pretrained("small_llama")
dist.barrier()
in_fp32 = FSDPConfig(mixed_precision_dtype=None)
model = load_sharded(transformers.LlamaForCausalLM, "small_llama", in_fp32)
whole = transformers.LlamaForCausalLM.from_pretrained("small_llama")
token_rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2

def train_with_theirs(model):
    options = transformers.TrainingArguments(
        "theirs", max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    return transformers.Trainer(model, options, train_dataset=token_rows).train().training_loss
"""


def test_transformers_trainer_with_a_sharded_model_says_what_to_do(kernel):
    kernel.ranks(TRAINERS)
    # With GPUs, accelerate raises before it reaches DDP.
    on_gpus = "with mock.patch.object(accelerate.Accelerator, 'multi_device', True): "
    for code in "train_with_theirs(model)", on_gpus + "accelerate.Accelerator().prepare(model)":
        error = kernel.fail(f"%%distributed\n{code}").error
        assert error.count("dtrain_nb.Trainer") == 1 and "from_pretrained" in error
    kernel.ranks("""
        losses = []
        def loss_fn(model, batch):
            loss = model(**batch).loss
            losses.append(loss.item())
            return loss
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Trainer(model, optimizer, loss_fn, make_loader(token_rows, 2)).fit(1)
        torch.testing.assert_close(losses[0], train_with_theirs(whole), rtol=1e-5, atol=0)
    """)
