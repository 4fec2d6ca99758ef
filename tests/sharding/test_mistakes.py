"""What people do in a notebook either works, or is refused with the remedy."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper, init_distributed
from dtrain_nb.models.wrappers import require_in_step
from dtrain_nb.runtime import events
from tests import tiny
from tests.sharding.common import (
    BATCH,
    Homemade,
    assert_same_step,
    error,
    fp32,
    gradients,
    homemade_inputs,
    loss_of,
    share,
    step,
)


def refused(message):
    return pytest.raises(ConfigError, match=message)


def test_plain_python_needs_no_launcher():
    code = """
import torch, dtrain_nb
model = dtrain_nb.fsdp_wrapper(torch.nn.Linear(2, 1, bias=False))
model(torch.ones(2, device=model.weight.device)).backward()
print(model.weight.grad.full_tensor().tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), done.stderr) == ("[[1.0, 1.0]]", "")


def test_sampling_between_steps(pools):
    def check():
        for name, strategy in (("qwen_image", "FULL_SHARD"), ("llama", "SHARD_GRAD_OP")):
            plain, batch = tiny.build(name), tiny.inputs(name, BATCH)
            model = fsdp_wrapper(tiny.build(name), fp32(strategy, recompute="full"))
            optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, plain)]
            for sampling in (torch.inference_mode, torch.no_grad, torch.enable_grad):
                with sampling():
                    model(**batch)
                if sampling is not torch.enable_grad:
                    assert all(isinstance(p, DTensor) for p in model.parameters())
                for optimizer in optimizers:
                    optimizer.step()
                assert_same_step(model, plain, batch)
        prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(**prompt), plain.generate(**prompt))

    pools(2).call(check)


def test_changing_the_output_in_place(pools):
    def backward(model, batch):
        output = model(**batch)
        output += 1
        output.square().mean().backward()
        return gradients(model)

    def check():
        batch = homemade_inputs()
        ours = backward(fsdp_wrapper(Homemade(), fp32()), share(batch))
        return error(ours, backward(Homemade(), batch))

    assert max(pools(2).call(check)) < 1e-5


def test_a_step_after_a_caught_failure_is_exact(pools):
    def fail(*_):
        raise KeyboardInterrupt

    def check():
        batch = homemade_inputs()
        for mode in ("none", "selective", "offload"):
            model = fsdp_wrapper(Homemade(depth=3), fp32(recompute=mode))
            layer = model.blocks[1].out
            for register in (layer.register_forward_hook, layer.register_full_backward_hook):
                with register(fail), pytest.raises(KeyboardInterrupt):
                    step(model, batch)
                assert_same_step(model, Homemade(depth=3), batch)

    pools(2).call(check)


def test_an_optimizer_that_would_train_nothing(pools):
    def check():
        model, batch = Homemade(), homemade_inputs()
        early = torch.optim.SGD(model.parameters())
        fsdp_wrapper(model)
        with refused("made before fsdp_wrapper"):
            early.step()

        model(**batch)  # a try in a cell, with no backward
        optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), step(model, batch)[0]
        optimizer.step()
        assert all(isinstance(p, DTensor) for p in optimizer.param_groups[0]["params"])
        assert step(model, batch)[0] < before

        model = fsdp_wrapper(Homemade(), FSDPConfig("SHARD_GRAD_OP"))
        model(**batch)
        assert all(isinstance(p, DTensor) for p in model.head.parameters())
        torch.optim.SGD(model.head.parameters()).step()

    pools(2).call(check)


def test_zero_grad_between_forward_and_backward(pools):
    def check():
        model, batch = fsdp_wrapper(Homemade(), fp32("SHARD_GRAD_OP")), homemade_inputs()
        for _ in range(2):
            loss = loss_of(model, share(batch))
            model.zero_grad()
            loss.backward()
        return error(gradients(model), step(Homemade(), batch)[1])

    assert max(pools(2).call(check)) < 1e-5


def test_weights_changed_after_a_forward_without_backward(pools):
    def check():
        model, batch = fsdp_wrapper(Homemade(), fp32("SHARD_GRAD_OP")), homemade_inputs()
        model(**batch)
        for parameter in model.parameters():
            parameter.data.zero_()
        assert not model(**batch).any()
        events.after_cell.run()
        nn.init.ones_(model.head.bias)
        output = model(**batch)
        events.after_cell.run()
        output.sum().backward()
        assert (
            output.eq(1).all()
            and model.head.bias.grad.full_tensor().eq(output[..., 0].numel()).all()
        )

    pools(2).call(check)


def test_packed_documents_have_one_loss_in_training_and_evaluation(pools):
    def losses():
        batch = {**tiny.inputs("llama", 1), "position_ids": torch.arange(16)[None] % 8}
        model = fsdp_wrapper(tiny.build("llama"), fp32())
        return loss_of(model, batch).item(), torch.no_grad()(loss_of)(model, batch).item()

    training, evaluation = pools(2).call(losses)[0]
    assert training == pytest.approx(evaluation, rel=1e-6)


def test_changes_after_wrapping(pools):
    def check():
        model, batch = Homemade().requires_grad_(False), homemade_inputs()
        fsdp_wrapper(model, ignored_modules=[model.head])(**batch)
        model.blocks.requires_grad_(True)
        plain = Homemade().requires_grad_(False)
        plain.blocks.requires_grad_(True)
        assert error(step(model, share(batch))[1], step(plain, batch)[1]) < 0.02
        model.head.requires_grad_(True)
        with refused("head.weight is trainable but not sharded"):
            model(**batch)

        model = Homemade().bfloat16()
        model.embed.requires_grad_(False)
        fsdp_wrapper(model).requires_grad_(True)
        with refused("several dtypes"):
            model(**batch)

    pools(2).call(check)


def test_wrapping_twice(pools):
    def check():
        model = fsdp_wrapper(Homemade(), fp32())
        before = list(model.parameters())
        assert fsdp_wrapper(model, fp32()) is model
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        with refused("already sharded with other options"):
            fsdp_wrapper(model, fp32(recompute="full"))
        with refused("0 is already sharded"):
            fsdp_wrapper(nn.Sequential(model))
        with refused("already sharded"):
            fsdp_wrapper(model.blocks[0])
        assert_same_step(model, Homemade(), homemade_inputs())

    pools(2).call(check)


def test_refusals_reach_all_ranks_and_leave_the_model_usable(pools):
    def check():
        model, rank = Homemade(), init_distributed().rank
        attempts = {
            "head.weight is in ignored_modules but trainable": (None, [model.head]),
            "not a module of this model": (None, ["head"] if rank else []),
            "must be an FSDPConfig": ("FULL_SHARD", None),
            "no such block.*Block": (FSDPConfig(block_types="Layer"), None),
            "num_shard=3.*2 ranks": (FSDPConfig("HYBRID_SHARD", num_shard=3), None),
            "differ in the config": (FSDPConfig(cpu_offload=bool(rank)), None),
        }
        for message, arguments in attempts.items():
            with refused(message):
                fsdp_wrapper(model, *arguments)
        assert_same_step(fsdp_wrapper(model, fp32()), Homemade(), homemade_inputs())

        scalar, checkpointing = nn.Linear(2, 2), tiny.build("flux")
        scalar.scale = nn.Parameter(torch.tensor(1.0))
        checkpointing.enable_gradient_checkpointing()
        shuffled = Homemade()
        for name in ("ab", "ba")[rank]:
            setattr(shuffled, name, nn.Parameter(torch.ones(4)))
        models = {
            "differ in the order of their tensors": shuffled,
            "differ in blocks.2": Homemade(depth=2 + rank),
            "load_sharded": Homemade().to("meta"),
            "scale is a scalar": scalar,
            "no forward": nn.ModuleList([Homemade()]),
            "pipeline.transformer": object(),
            "its own checkpointing": checkpointing,
            "No blocks were found": nn.Linear(2, 2),
        }
        for message, model in models.items():
            with refused(message):
                fsdp_wrapper(model, FSDPConfig(recompute="full"))
        batch = tiny.inputs("flux", BATCH)
        assert_same_step(fsdp_wrapper(checkpointing, fp32()), tiny.build("flux"), batch)

    pools(2).call(check)


def test_batch_norm_trains_only_with_fixed_statistics(pools):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def check():
        model, batch = fsdp_wrapper(build()), {"input": torch.arange(16.0).view(4, 4)}
        with refused("SyncBatchNorm"):
            model(**batch)
        return error(step(model.eval(), share(batch))[1], step(build().eval(), batch)[1])

    assert max(pools(2).call(check)) < 0.02


def test_the_model_keeps_its_stock_name(pools):
    def check():
        model = fsdp_wrapper(tiny.build("pixart"))
        assert isinstance(model, tiny.model_class("pixart"))
        with refused("export_pretrained"):
            model.save_pretrained("unused")
        with refused("before fsdp_wrapper"):
            copy.deepcopy(model)
        llama = fsdp_wrapper(tiny.build("llama").model)
        states = llama(tiny.inputs("llama")["input_ids"], output_hidden_states=True).hidden_states
        return json.loads(model.to_json_string())["_class_name"], len(states)

    assert pools(1).call(check) == [("PixArtTransformer2DModel", 3)]


def test_require_in_step(pools):
    def check():
        batch = homemade_inputs()
        with refused("2 ranks.*embed.weight.*NO_SHARD"):
            require_in_step(Homemade())
        require_in_step(Homemade().requires_grad_(False))
        for wrap in (fsdp_wrapper, nn.parallel.DistributedDataParallel):
            inner, asked = Homemade(), []
            model = wrap(inner)
            require_in_step(model)
            # From inside the forward, where FSDP's parameters are plain and DDP is out of sight.
            inner.head.register_forward_hook(
                lambda *_, m=inner, a=asked: a.append(require_in_step(m))
            )
            loss_of(model, batch).backward()
            assert asked
        model = fsdp_wrapper(Homemade())
        model.extra = nn.Linear(2, 2)
        with refused("extra.weight"):
            require_in_step(model)

    pools(2).call(check)
    assert pools(1).call(lambda: require_in_step(Homemade())) == [None]


def test_zero_grad_on_a_part_or_a_container_between_forward_and_backward(pools):
    def check():
        model, batch = fsdp_wrapper(Homemade(), fp32("SHARD_GRAD_OP")), homemade_inputs()
        plain, outer = Homemade(), nn.ModuleList([model])
        for ours, theirs, to_none in [
            (outer, plain, True),
            (outer, plain, True),
            (model.head, plain.head, True),
            (model.blocks[0], plain.blocks[0], False),
        ]:
            losses = loss_of(model, share(batch)), loss_of(plain, batch)
            ours.zero_grad(to_none)
            theirs.zero_grad(to_none)
            torch.autograd.backward(losses)
            assert error(gradients(model), gradients(plain)) < 1e-5

    pools(2).call(check)


def test_fusing_projections_after_wrapping(pools):
    def check():
        with refused("can't be fused"):
            fsdp_wrapper(tiny.build("pixart")).fuse_qkv_projections()

    pools(2).call(check)
