"""Ranks that take different paths, and models that change between forward and backward."""

import copy
import gc
import io
import pickle
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from dtrain_nb import (
    Checkpointer,
    CheckpointError,
    ConfigError,
    FSDPConfig,
    fsdp_wrapper,
    init_distributed,
)
from dtrain_nb.checkpoint import snapshot
from dtrain_nb.runtime.internals import fsdp_state
from tests import tiny
from tests.sharding.common import (
    Homemade,
    assert_same_step,
    error,
    fp32,
    gradients,
    homemade_inputs,
    loss_of,
    share,
    step,
    whole,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def against_plain(build, backward, **options):
    """The sharded gradients' error against the mean over ranks of plain ones, in a second step."""
    world = init_distributed()
    plain, model = build().to(world.device), fsdp_wrapper(build(), fp32(**options))
    with world.device:
        for rank in range(world.size):
            backward(plain, rank)
        for _ in range(2):
            model.zero_grad(), backward(model, world.rank)
    expected = {name: grad.cpu() / world.size for name, grad in gradients(plain).items()}
    return error(gradients(model), expected)


class ThreeTasks(transformers.LlamaForCausalLM):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(tiny.build("llama").config)
        self.first, self.second, self.third = (nn.Linear(32, 3) for _ in range(3))

    def forward(self, ids, task):
        return (self.first, self.second)[task](self.model(ids).last_hidden_state)


def two_adapters():
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False}
    model = get_peft_model(tiny.build("llama"), LoraConfig(**options), "one")
    model.add_adapter("two", LoraConfig(**options))
    return with_adapter(model, "one")


def with_adapter(model, name):
    model.set_adapter(name)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in key)
    return model


def rows(rank):
    return {"input_ids": (ids := torch.arange(16)[None] + rank), "labels": ids}


def heads(model, rank):
    model(rows(rank)["input_ids"], rank).square().mean().backward()


def adapter_by_rank(model, rank):
    with_adapter(model, ["one", "two"][rank])(**rows(rank)).loss.backward()


class Adapted(nn.Module):
    """Frozen but for its head and an adapter in each block, which rank 0 doesn't use."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.adapter = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)

        def forward(self, x, adapt):
            return self.base(x) + (self.adapter(x) if adapt else 0)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList(self.Block() for _ in "ab"), nn.Linear(4, 1)

    def forward(self, x, adapt):
        return self.head(self.blocks[1](self.blocks[0](x, adapt), adapt))


def embeddings_on_one_rank(model, rank):
    inputs = {"inputs_embeds": torch.ones(1, 16, 32)} if rank else rows(0)
    model(**inputs).logits.square().mean().backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "backward"),
    [
        (ThreeTasks, heads),
        (two_adapters, adapter_by_rank),
        (Adapted, lambda model, rank: model(torch.ones(4), rank).sum().backward()),
        (lambda: tiny.build("llama"), embeddings_on_one_rank),
    ],
)
def test_ranks_may_use_different_parameters_of_a_stock_model(pools, device, build, backward):
    assert max(pools(2, device).call(against_plain, build, backward)) < 1e-5


def test_ranks_that_run_different_blocks_are_refused(pools):
    class Dropping(Homemade):
        def forward(self, points, when):
            return self.head(self.blocks[init_distributed().rank](self.embed(points)))

    def check():
        with pytest.raises(ConfigError, match="different blocks"):
            step(fsdp_wrapper(Dropping(), fp32()), homemade_inputs())
        step(fsdp_wrapper(Dropping(), fp32(block_types=())), homemade_inputs())

    pools(2).call(check)


def test_ranks_that_freeze_or_borrow_different_weights_are_refused(pools):
    class Borrowing(Homemade):
        def forward(self, points, when):
            return self.embed(points) @ self.blocks[init_distributed().rank].out.weight

    def check():
        with pytest.raises(ConfigError, match="different blocks"):
            step(fsdp_wrapper(Borrowing(), fp32()), homemade_inputs())
        model = fsdp_wrapper(two_adapters(), fp32())
        model.set_adapter(["one", "two"][init_distributed().rank])
        with pytest.raises(ConfigError, match="set_adapter"):
            model(**rows(0)).loss.backward()
        assert not gradients(model)

    pools(2).call(check)


def beside_a_reference(model, rank):
    loss = model(**rows(rank)).loss
    with model.disable_adapter():
        reference = model(**rows(rank)).loss.detach()
    (loss - reference).backward()


@pytest.mark.parametrize("strategy", ["SHARD_GRAD_OP", "NO_SHARD"])
def test_a_reference_pass_without_the_adapter(pools, strategy):
    errors = pools(2).call(
        against_plain, two_adapters, beside_a_reference, sharding_strategy=strategy
    )
    assert max(errors) < 1e-5


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.options, self.nested = nn.Linear(4, 4), SimpleNamespace(k=1), {"a": [1]}
        self.gain = torch.ones(())
        self.register_buffer("queue", torch.ones(1 << 18))

    def forward(self, x):
        y = self.layer(x) * self.options.k * self.nested["a"][0] * self.gain.item()
        y = (y * self.queue[0].item()).tanh()
        self.queue[0] *= 2
        self.statistic = y.norm()
        return y


def stateful():
    torch.manual_seed(0)
    return nn.Sequential(Stateful(), Stateful())


def changed_before_backward(model, rank):
    def set_all(value):
        for block in model:
            block.options.k = block.nested["a"][0] = value
            block.gain.fill_(value), block.queue.fill_(value)

    set_all(1)
    loss = model(torch.full((4,), 1.0 + rank)).sum()
    set_all(3), loss.backward()


def test_recompute_keeps_no_earlier_step_alive(pools):
    def alive():
        model, inputs = fsdp_wrapper(stateful(), fp32(recompute="full")), []
        for _ in range(5):
            model(x := torch.ones(4)).sum().backward()
            inputs.append(weakref.ref(x))
        gc.collect()
        return sum(ref() is not None for ref in inputs)

    assert pools(1).call(alive)[0] <= 1


def switched(model, rank):
    sum(with_adapter(model, name)(**rows(rank)).loss for name in ("one", "two")).backward()


def switched_off(model, rank):
    loss = with_adapter(model, "one")(**rows(rank)).loss
    for layer in model.modules():
        vars(layer)["_disable_adapters"] = True
    loss.backward()
    for layer in model.modules():
        vars(layer)["_disable_adapters"] = False


def wan_with_lora():
    model = tiny.build("wan")
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    return model


def scaled(model, rank):
    inputs = tiny.inputs("wan", seed=rank) | {"attention_kwargs": {"scale": 0.5}}
    loss_of(model, inputs).backward()


def trained_afterwards(model, rank):
    loss = loss_of(model.eval(), homemade_inputs())
    model.train(), loss.backward()


def with_dropout():
    model = Homemade()
    for block in model.blocks:
        block.out = nn.Sequential(block.out, nn.Dropout(0.5))
    return model


@pytest.mark.parametrize("recompute", ["full", "selective", "offload"])
@pytest.mark.parametrize(
    ("build", "backward"),
    [
        (two_adapters, switched),
        (two_adapters, switched_off),
        (wan_with_lora, scaled),
        (with_dropout, trained_afterwards),
        (stateful, changed_before_backward),
    ],
)
def test_recompute_sees_the_state_of_the_forward_pass(pools, build, backward, recompute):
    assert max(pools(2).call(against_plain, build, backward, recompute=recompute)) < 1e-5


def test_recompute_updates_a_running_statistic_once(pools):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in "ab"))

    def check():
        models = fsdp_wrapper(build(), fp32(recompute="full")), build()
        for model in models:
            step(model, {"input": torch.arange(16.0).view(4, 4)})
        return error(*(dict(model.named_buffers()) for model in models))

    assert pools(1).call(check)[0] < 1e-6


class Reaching(Homemade):
    def forward(self, points, when):
        early = self.blocks[1].out(self.embed(points))
        hidden = self.blocks[1](self.blocks[0](early))
        weight = self.blocks[0].out.weight
        return self.head(hidden @ weight.T) * weight.norm() + weight.square().sum()


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_a_blocks_weight_may_be_used_before_and_after_the_block(pools, strategy):
    def backward(model, rank):
        loss_of(model, homemade_inputs(2, 3 + rank)).backward()

    found = pools(2).call(against_plain, Reaching, backward, sharding_strategy=strategy)
    assert max(found) < 1e-5


def test_casting_and_resizing_leave_the_model_unharmed(pools):
    def check():
        model, batch = fsdp_wrapper(tiny.build("llama")), tiny.inputs("llama")
        before, expected = whole(model.state_dict()), step(model, batch)
        model.to(torch.bfloat16), model.model.layers[0].mlp.bfloat16(), model.float()
        attempts = {
            "can't be cast to torch.float16": model.half,
            "can't be cast to torch.float64": model.lm_head.double,
            "Resize them before": lambda: model.resize_token_embeddings(70),
        }
        for message, attempt in attempts.items():
            with pytest.raises(ConfigError, match=message):
                attempt()
        assert error(whole(model.state_dict()), before) == 0
        assert error(step(model, batch)[1], expected[1]) == 0
        model.zero_grad()
        assert type(copy.deepcopy(model.lm_head).to("cpu")) is nn.Linear
        kept, model.lm_head.weight = model.lm_head.weight, nn.Parameter(torch.zeros(64, 32))
        with pytest.raises(ConfigError, match=r"Linear\.weight was replaced"):
            model(**batch)
        model.lm_head.weight = kept
        assert step(model, batch)[0] == expected[0]
        with pytest.raises(ConfigError, match="can't be merged"):
            fsdp_wrapper(two_adapters()).merge_and_unload()
        frozen = fsdp_wrapper(Homemade().requires_grad_(False)).bfloat16()
        assert frozen.head.weight.dtype == torch.bfloat16 and frozen(**homemade_inputs()).any()

    pools(2).call(check)


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
def test_a_gradient_penalty_is_refused_and_costs_no_gradients(pools, strategy):
    def check():
        model, batch = fsdp_wrapper(Homemade(), fp32(strategy)), homemade_inputs()
        before, points = step(model, batch)[1], batch["points"].clone().requires_grad_()
        with pytest.raises(ConfigError, match="second-order"):
            torch.autograd.grad(model(points, batch["when"]).sum(), points, create_graph=True)
        model(**batch)
        assert error(gradients(model), before) == 0
        assert_same_step(model, Homemade(), batch)

    pools(2).call(check)


def with_penalties(model, rank):
    y = model(**homemade_inputs())
    (slope,) = torch.autograd.grad(y.sin().sum() * (1 + rank), y, create_graph=True)
    norm = model.head.weight.square().sum()
    (slope.square().mean() + getattr(norm, "full_tensor", norm.clone)()).backward()


def test_penalties_on_the_output_and_on_a_weight(pools):
    assert max(pools(2).call(against_plain, Homemade, with_penalties)) < 1e-5


def test_writing_to_a_shard_from_outside_its_block_is_not_lost(pools):
    class Pruning(Homemade):
        def forward(self, points, when):
            self.blocks[0].out.weight.data.mul_(torch.eye(16))

    def check():
        with pytest.raises(ConfigError, match="outside that block"):
            fsdp_wrapper(Pruning(), fp32())(**homemade_inputs())
        with pytest.raises(ConfigError, match="Resize them before"):
            fsdp_wrapper(tiny.build("llama")).model.resize_token_embeddings(80)

    pools(2).call(check)


def test_a_later_mixture_of_dtypes_is_explained(pools):
    class Late(Homemade):
        def forward(self, points, when):
            return (
                super().forward(points, when) @ torch.ones(3) if self.late else self.embed(points)
            )

    def check():
        model = fsdp_wrapper(Late())
        model.late = False
        model(**homemade_inputs())
        model.late = True
        with pytest.raises(ConfigError, match=r"mixes dtypes.*mixed_precision_dtype=None"):
            model(**homemade_inputs())

    pools(1).call(check)


def test_a_models_own_error_is_not_taken_for_a_mixture_of_dtypes(pools):
    class Strict(Homemade):
        def forward(self, points, when):
            raise RuntimeError("The two lengths should be the same")

    def check():
        with pytest.raises(RuntimeError, match=r"^The two lengths"):
            fsdp_wrapper(Strict())(**homemade_inputs())

    pools(1).call(check)


def test_a_number_from_one_shard_is_refused(pools):
    def check():
        expected = tiny.build("llama").lm_head.weight.mean().item()
        weight = fsdp_wrapper(tiny.build("llama")).lm_head.weight.detach()
        copied = fsdp_wrapper(tiny.build("llama"), FSDPConfig("NO_SHARD")).lm_head.weight
        assert weight.mean().full_tensor().item() == pytest.approx(expected)
        if init_distributed().rank == 0:  # neither the error nor the replica needs another rank
            for value in weight.mean(), weight.norm(), weight.max():
                for read in torch.Tensor.item, float, bool:
                    with pytest.raises(ConfigError, match="full_tensor"):
                        read(value)
            assert copied.detach().mean().item() == pytest.approx(expected)

    pools(2).call(check)


def test_a_nan_in_another_ranks_shard_is_never_missed(pools):
    def check():
        weight = fsdp_wrapper(tiny.build("llama")).lm_head.weight.detach()
        if init_distributed().rank == 1:
            weight.to_local()[0, 0] = torch.nan
        try:
            return bool(weight.isnan().any())  # torch 2.14 all-gathers for this
        except ConfigError as error:
            assert "full_tensor" in str(error)
            return "refused"

    assert pools(2).call(check) in ([True, True], ["refused", "refused"])


def test_saving_one_ranks_shards_is_refused(pools):
    def check():
        model, plain = fsdp_wrapper(Homemade(), fp32()), Homemade()
        optimizer = torch.optim.Adam(model.parameters())
        step(model, homemade_inputs())
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        step(plain, homemade_inputs())
        assert norm.item() == pytest.approx(
            nn.utils.clip_grad_norm_(plain.parameters(), 1e9).item()
        )
        optimizer.step()
        for value in model.state_dict(), optimizer.state_dict(), model.head.weight:
            with pytest.raises(ConfigError, match="export_pretrained"):
                torch.save(value, io.BytesIO())
        with pytest.raises(ConfigError, match="export_pretrained"):
            pickle.dumps(model.head)
        with pytest.raises(ConfigError, match="export_pretrained"):
            fsdp_wrapper(tiny.build("flux")).save_lora_adapter("unused")
        model.load_state_dict(copy.deepcopy(model.state_dict()))

        torch.save(fsdp_wrapper(Homemade(), fp32("NO_SHARD")).state_dict(), file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()))
        assert torch.equal(stored["head.weight"].to_local(), plain.head.weight)

    pools(2).call(check)


def adapters_in_bf16():
    """As transformers adds them: in the base's dtype, with only the last one active."""
    model = tiny.build("llama").bfloat16()
    options = {"r": 4, "init_lora_weights": False, "modules_to_save": ["norm"], "use_dora": True}
    torch.manual_seed(0)
    for name, target in ("one", "q_proj"), ("two", "v_proj"):
        model.add_adapter(LoraConfig(target_modules=[target], **options), name)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"sharding_strategy": "NO_SHARD"}, {"cpu_offload": "frozen", "recompute": "full"}],
    ids=str,
)
def test_an_adapter_that_was_inactive_at_wrapping_trains_as_an_active_one(pools, options):
    def trained(active_at_wrapping):
        model, batch = adapters_in_bf16(), share(tiny.inputs("llama", 4))
        model.set_adapter(active_at_wrapping)
        step(fsdp_wrapper(model, FSDPConfig(**options)), batch)
        model.set_adapter("one")
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(2):
            step(model, batch)
            optimizer.step()
        return whole({name: p for name, p in model.named_parameters() if p.requires_grad})

    def check():
        late, early = trained("two"), trained("one")
        assert {weight.dtype for weight in late.values()} == {torch.float32}
        assert error(late, early) == 0 < error(late, {k: start[k] for k in late})

    start = adapters_in_bf16().state_dict()
    pools(2).call(check)


def test_unfreezing_weights_in_half_precision_is_refused_and_the_advice_works(pools):
    def check():
        model, batch = Homemade().bfloat16(), homemade_inputs()
        model.head.requires_grad_(False)
        step(fsdp_wrapper(model), batch)
        model.requires_grad_(False).head.requires_grad_(True)
        with pytest.raises(ConfigError, match=r"unfrozen after sharding.*freeze them afterwards"):
            step(model, batch)

        model = fsdp_wrapper(Homemade().bfloat16())
        model.head.requires_grad_(False)
        step(model, batch)
        model.requires_grad_(False).head.requires_grad_(True)
        assert step(model, batch)[1]["head.weight"].dtype == torch.float32

    pools(2).call(check)


def test_a_reset_waits_for_the_device_before_it_drops_buffers(pools):
    def check():
        model, waits = fsdp_wrapper(Homemade(), fp32()), []
        with model.head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(**homemade_inputs())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch.cpu, "synchronize", lambda _: waits.append(fsdp_state.in_forward(model))
            )
            model(**homemade_inputs())
        return waits

    assert pools(1).call(check) == [[True]]


def test_a_compiled_block_is_recomputed_with_the_adapter_of_its_forward(pools):
    def check():
        with torch.compiler.set_stance(force_backend="aot_eager"):
            return against_plain(two_adapters, switched, recompute="full", compile=True)

    assert max(pools(2).call(check)) < 1e-5


def test_a_checkpoint_whose_inactive_adapter_was_in_bf16_resumes(pools, tmp_path):
    def checkpointer(model, trainable_only):
        folder = tmp_path / str(trainable_only)
        return Checkpointer(folder, {"model": model}, trainable_only=trainable_only)

    def check():
        saved, other = adapters_in_bf16(), adapters_in_bf16()
        checkpointer(saved, False).save(1, blocking=True)
        # Stored checkpoints may have only the fingerprint of an inactive adapter.
        with patch.object(snapshot, "adapter_parameters", lambda _: set()):
            checkpointer(saved, True).save(1, blocking=True)
        assert checkpointer(fsdp_wrapper(adapters_in_bf16()), True).resume() == 1
        other.model.layers[0].self_attn.q_proj.lora_A["one"].weight.data += 1
        with pytest.raises(CheckpointError, match=r"different base model.*lora_A\.one"):
            checkpointer(fsdp_wrapper(other), True).resume()
        assert checkpointer(other, False).resume() == 1
        assert error(whole(other.state_dict()), saved.state_dict()) == 0

    pools(2).call(check)
