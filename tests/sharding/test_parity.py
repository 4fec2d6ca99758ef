"""Sharding never changes the answer."""

import copy

import pytest
import torch
from torch import nn

from dtrain_nb import FSDPConfig, fsdp_wrapper, init_distributed
from dtrain_nb.sharding.config import STRATEGIES
from tests import tiny
from tests.sharding.common import (
    BATCH,
    Block,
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

GPU = pytest.param(2, "cuda", marks=pytest.mark.gpu)


def train_beside_a_plain_model(config, shards):
    """Seeded differently on each rank; two steps with clipping."""
    world, batch = init_distributed(), tiny.inputs("llama", BATCH)
    plain, model = tiny.build("llama"), fsdp_wrapper(tiny.build("llama", world.rank), config)
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert weight.to_local().numel() * shards == weight.numel()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, plain)]
    for _ in range(2):
        assert_same_step(model, plain, batch)
        for m, optimizer in zip((model, plain), optimizers, strict=True):
            if not config.cpu_offload:  # torch can't reduce host norms over NCCL
                nn.utils.clip_grad_norm_(m.parameters(), 0.1)
            optimizer.step()
    assert error(whole(model.state_dict()), plain.state_dict()) < 1e-6


@pytest.mark.parametrize("size, device", [(1, "cpu"), (2, "cpu"), (4, "cpu"), GPU])
def test_every_strategy(pools, size, device):
    def check():
        for strategy in STRATEGIES:
            hybrid = {"num_shard": min(size, 2)} if "HYBRID" in strategy else {}
            shards = 1 if strategy == "NO_SHARD" else hybrid.get("num_shard", size)
            train_beside_a_plain_model(fp32(strategy, **hybrid), shards)
        train_beside_a_plain_model(fp32(backward_prefetch="BACKWARD_POST", cpu_offload=True), size)

    pools(size, device).call(check)


@pytest.mark.parametrize("size, device", [(2, "cpu"), (4, "cpu"), GPU])
def test_every_family(pools, size, device):
    def check():
        for name in tiny.NAMES:
            plain, model = tiny.build(name), fsdp_wrapper(tiny.build(name), fp32())
            assert list(model.state_dict()) == list(plain.state_dict())
            assert sum(hasattr(module, "unshard") for module in model.modules()) == 3
            assert_same_step(model, plain, tiny.inputs(name, BATCH))

    pools(size, device).call(check)


def test_bf16_has_at_most_twice_the_error_of_autocast(pools):
    def errors():
        found = {}
        for name in tiny.NAMES:
            batch, plain = tiny.inputs(name, BATCH), tiny.build(name)
            if name in ("qwen_image", "flux"):  # these round the timestep themselves
                batch["timestep"] = torch.arange(BATCH).remainder(4).add(1).float() / 8
            exact = step(plain, batch)[1]
            plain.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(plain, batch)
            loss.backward()
            ours = step(fsdp_wrapper(tiny.build(name)), share(batch))[1]
            assert {gradient.dtype for gradient in ours.values()} == {torch.float32}
            found[name] = error(ours, exact), error(gradients(plain), exact)
        return found

    for name, (ours, autocast) in pools(2).call(errors)[0].items():
        assert 1e-4 < ours <= 2 * autocast, name


def test_gradients_are_reduced_in_fp32(pools):
    def mean_gradient(divide_by):
        model = fsdp_wrapper(nn.Linear(1, 2, bias=False))
        if divide_by:
            model.set_gradient_divide_factor(divide_by)
        model(torch.tensor([[256.0, 1.0][init_distributed().rank]])).sum().backward()
        return model.weight.grad.full_tensor()[0].item()

    assert pools(2).call(mean_gradient, None) == [128.5] * 2  # which bf16 doesn't have
    assert pools(2).call(mean_gradient, 1.0) == [257] * 2


def test_timesteps_and_rotary_tables_are_not_rounded(pools):
    def check():
        seen = {}
        model, batch = fsdp_wrapper(tiny.build("wan")), tiny.inputs("wan")
        for key, module in {"time": model.condition_embedder, "block": model.blocks[1]}.items():
            module.register_forward_pre_hook(lambda _, args, key=key: seen.update({key: args}))
        output = model(**{**batch, "timestep": torch.full((2,), 999.0)}).sample
        assert seen["time"][0].tolist() == [999, 999]
        assert seen["block"][0].dtype == torch.bfloat16
        assert seen["block"][3][0].dtype == output.dtype == model.dtype == torch.float32

    pools(1).call(check)


def test_wan_keeps_its_fp32_parts_like_the_stock_bf16_model(pools, tmp_path):
    tiny.build("wan").save_pretrained(tmp_path)

    def check():
        stock = tiny.model_class("wan").from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
        assert {p.dtype for p in stock.parameters()} == {torch.bfloat16, torch.float32}
        model, batch = fsdp_wrapper(copy.deepcopy(stock)), tiny.inputs("wan")
        assert {p.dtype for p in model.parameters()} == {torch.float32}
        for key in ("hidden_states", "encoder_hidden_states"):
            batch[key] = batch[key].bfloat16()
        assert torch.equal(model(**batch).sample, stock(**batch).sample)
        assert error(step(model, batch)[1], step(stock, batch)[1]) < 2**-8

    pools(2).call(check)


def test_tied_weights_and_parameters_without_a_gradient(pools):
    def tied_blocks():
        model = Homemade(depth=3)
        model.blocks[1].out.weight = model.blocks[0].out.weight
        return model

    def check():
        plain, model = (tiny.build("llama", tie_word_embeddings=True) for _ in range(2))
        assert_same_step(fsdp_wrapper(model, fp32()), plain, tiny.inputs("llama", BATCH))
        assert model.lm_head.weight is model.model.embed_tokens.weight

        model = fsdp_wrapper(tied_blocks(), fp32(recompute="full"))
        assert_same_step(model, tied_blocks(), homemade_inputs())

        model = fsdp_wrapper(tiny.build("qwen_image"))
        step(model, tiny.inputs("qwen_image"))
        assert sum(p.grad is None for p in model.parameters()) >= 6

    pools(2).call(check)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abc"})

    def forward(self, x, route):
        return torch.stack([self.experts[name](row) for row, name in zip(x, route, strict=True)])


def test_ranks_may_use_different_parameters(pools):
    def check():
        batch = {"x": torch.arange(8.0).view(2, 4), "route": ["a", "b"]}
        assert_same_step(fsdp_wrapper(Experts(), fp32()), Experts(), batch)

        # In bf16, with a first backward that isn't reduced.
        plain, model = Experts(), fsdp_wrapper(Experts())
        for sync, route in ((False, ["a", "a"]), (True, ["a", "b"])):
            model.set_requires_gradient_sync(sync)
            loss_of(model, share({**batch, "route": route})).backward()
            loss_of(plain, {**batch, "route": route}).backward()
        assert error(gradients(model), gradients(plain)) < 0.02

    pools(2).call(check)


def test_any_module_works_and_may_read_its_own_dtype(pools):
    def check():
        batch, rank = homemade_inputs(), init_distributed().rank
        for types in (None, Block, ["Block"]):
            model = fsdp_wrapper(Homemade(seed=rank), fp32(block_types=types))
            assert all(hasattr(block, "unshard") for block in model.blocks)
            assert_same_step(model, Homemade(), batch)
        exact = step(Homemade(), batch)[1]
        for dtype in (torch.bfloat16, torch.float16):
            model = fsdp_wrapper(Homemade(), FSDPConfig(mixed_precision_dtype=dtype))
            assert error(step(model, share(batch))[1], exact) < 0.02
            assert model.seen == (dtype, torch.float32)

    pools(2).call(check)


def test_other_stock_models_work_from_what_they_declare(pools):
    def gpt2():
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(GPT2Config(vocab_size=tiny.VOCAB, **sizes)).eval()

    def unet():
        from diffusers import UNet2DModel

        torch.manual_seed(0)
        return UNet2DModel(
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(8, 8),
            norm_num_groups=2,
        )

    def check():
        pictures = {"sample": torch.linspace(-1, 1, 192).view(4, 3, 4, 4)}
        pictures["timestep"] = torch.tensor([1, 10, 500, 999])
        for build, batch in ((gpt2, tiny.inputs("llama", 4)), (unet, pictures)):
            model = fsdp_wrapper(build(), fp32(recompute="full"))
            assert sum(hasattr(module, "unshard") for module in model.modules()) > 2
            assert_same_step(model, build(), batch)
            ours = step(fsdp_wrapper(build(), FSDPConfig(fp32_attention=True)), share(batch))[1]
            assert error(ours, step(build(), batch)[1]) < 0.05

    pools(2).call(check)


def test_lora_on_a_frozen_bf16_base(pools):
    def build(name):
        from peft import LoraConfig, get_peft_model, inject_adapter_in_model

        model = tiny.build(name).bfloat16()
        torch.manual_seed(0)
        lora = LoraConfig(r=2, target_modules=["to_q", "q_proj"], init_lora_weights=False)
        if name == "llama":
            return get_peft_model(model, lora)
        return inject_adapter_in_model(lora, model)

    def check():
        for name in ("pixart", "llama"):
            batch = tiny.inputs(name, BATCH)
            plain = build(name).float()
            assert_same_step(fsdp_wrapper(build(name), fp32(recompute="offload")), plain, batch)

            model = fsdp_wrapper(build(name))
            stored = {(p.requires_grad, p.dtype) for p in model.parameters()}
            assert stored == {(True, torch.float32), (False, torch.bfloat16)}
            assert error(step(model, share(batch))[1], gradients(plain)) < 0.1
            torch.optim.AdamW(model.parameters(), fused=True).step()

        prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
        model = fsdp_wrapper(build("llama"), fp32())
        with torch.inference_mode():
            assert torch.equal(model.generate(**prompt), plain.generate(**prompt))
        assert_same_step(model, plain, batch)

    pools(2).call(check)


def test_frozen_ignored_modules_stay_whole_and_equal(pools):
    def frozen(seed=0):
        model = Homemade(seed)
        model.time.requires_grad_(False)
        model.blocks[0].out.requires_grad_(False)
        return model

    def check():
        batch, plain = homemade_inputs(), frozen()
        for config, limit in ((fp32(), 1e-5), (FSDPConfig(), 0.02)):
            model = frozen(init_distributed().rank)
            fsdp_wrapper(model, config, [model.time, model.blocks[0].out])
            assert type(model.time.weight) is nn.Parameter
            assert torch.equal(model.time.weight, plain.time.weight)
            assert error(step(model, share(batch))[1], step(plain, batch)[1]) < limit
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            torch.optim.AdamW(model.parameters(), fused=True).step()

    pools(2).call(check)


def test_backward_prefetch_decides_when_the_next_block_is_gathered(pools):
    def order(prefetch):
        model, events = fsdp_wrapper(Homemade(), fp32(backward_prefetch=prefetch)), []
        loss = loss_of(model, homemade_inputs())
        group = model.blocks[0]._get_fsdp_state()._fsdp_param_group
        gather, later = group.unshard, model.blocks[1]._get_fsdp_state()._fsdp_param_group
        group.unshard = lambda *args: (events.append("gather 0"), gather(*args))
        reduce = later.post_backward
        later.post_backward = lambda: (events.append("reduce 1"), reduce())
        loss.backward()
        return events[0]

    found = pools(2).call(lambda: [order(p) for p in ("BACKWARD_PRE", "BACKWARD_POST", None)])
    assert found[0] == ["gather 0", "reduce 1", "reduce 1"]
