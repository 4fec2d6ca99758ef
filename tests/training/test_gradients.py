import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain_nb import (
    EMA,
    ConfigError,
    Trainer,
    contain_invalid_grad,
    global_mean,
    init_distributed,
    make_loader,
)
from dtrain_nb.training.update import invalid_grad_names, local_squared_norm
from tests.training import toy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def with_gradients(*grads):
    parameters = [nn.Parameter(torch.zeros(g.shape, dtype=g.dtype, device=g.device)) for g in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return torch.optim.SGD([*parameters, nn.Parameter(torch.zeros(1))])


@pytest.mark.parametrize("device", DEVICES)
def test_one_bad_value_on_one_rank_is_seen_by_all_and_huge_ones_are_not(pools, device):
    def run():
        for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float64:
            huge = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype, device=device)
            grads = [huge.clone(), -huge, huge[:0], torch.ones(3)]
            optimizer = with_gradients(*grads)
            assert contain_invalid_grad(optimizer) is False
            assert torch.equal(grads[0], huge)
            for bad, place in (math.nan, 0), (math.nan, 999), (math.inf, 500), (-math.inf, 17):
                grads[1].copy_(huge)
                if dist.get_rank() == 1:
                    grads[1][place] = bad
                assert contain_invalid_grad(optimizer) is True
        return contain_invalid_grad(with_gradients())

    assert pools(2, device).call(run) == [False, False]


def test_sparse_and_complex_gradients_and_several_optimizers():
    fine = with_gradients(torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.complex64))
    assert not contain_invalid_grad(fine)
    for bad in torch.tensor([0, math.nan]).to_sparse(), torch.tensor([complex(0, math.inf)]):
        assert contain_invalid_grad([fine, with_gradients(bad)])


def test_it_takes_one_fused_pass_one_collective_and_one_sync(pools):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.seen[operator.__name__.split(".")[0]] += 1
            return operator(*args, **kwargs or {})

    def run():
        model = toy.shard(nn.Sequential(*[toy.Block(0) for _ in range(3)]))
        model(torch.ones(1, 6)).sum().backward()
        plain = with_gradients(*[torch.ones(3) for _ in range(200)])
        optimizers, calls = [plain, torch.optim.SGD(model.parameters())], Calls()
        calls.seen = Counter()
        with calls:
            contain_invalid_grad(optimizers)
        return calls.seen

    seen = pools(2).call(run)[0]
    assert seen["allreduce_"] == seen["_local_scalar_dense"] == 1
    assert seen["_amp_foreach_non_finite_check_and_unscale_"] <= 2  # sharded and plain
    assert seen.total() < 30


def test_sharded_gradients_have_the_right_norm_and_names(pools):
    def run():
        norms = []
        for strategy, options in [
            ("FULL_SHARD", {}),  # the last layer's 3 rows leave rank 3 with an empty shard
            ("NO_SHARD", {}),
            ("HYBRID_SHARD", {"num_replicate": 2}),
        ]:
            model = toy.shard(toy.net(), strategy, **options)
            model(torch.ones(2, 3)).sum().backward()
            optimizer, part = (
                torch.optim.SGD(model.parameters()),
                local_squared_norm(model.parameters()),
            )
            dist.all_reduce(part)
            norms.append(part.sqrt().item())
            assert not contain_invalid_grad(optimizer)
            if dist.get_rank() == 2:
                model.last.bias.grad.to_local()[0] = math.nan
            assert contain_invalid_grad(optimizer)
            assert invalid_grad_names(dict(model.named_parameters())) == ["last.bias"]
        return norms

    model = toy.net()
    model(torch.ones(2, 3)).sum().backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert pools(4).call(run) == [pytest.approx([norm] * 3, rel=1e-6)] * 4


def masked_total(model, batch):
    """A sum over tokens, whose number differs from sample to sample."""
    mask = batch["x"] > 0.3
    return ((model(batch["x"]) - 1).square() * mask).sum(), mask.sum()


def test_a_hand_written_loop_gives_the_curve_of_one_process(pools):
    def token_mean(model, batch):
        total, count = masked_total(model, batch)
        return total / count.clamp(min=1), count

    def run(by_tokens):
        model, losses = toy.shard(toy.net()), []
        optimizer, ema = torch.optim.AdamW(model.parameters(), 0.02), EMA(model, 0.8)
        scheduler, data = toy.schedule(optimizer), make_loader(toy.rows(), 6, grad_accumulation=2)
        for _ in range(4):
            batches, loss = data.next_step(), 0
            count = sum((batch["x"] > 0.3).sum() for batch in batches if batch.samples)
            for batch in batches:
                if by_tokens:
                    part = global_mean(masked_total(model, batch)[0] * bool(batch.samples), count)
                else:
                    part = global_mean(toy.denoise(model, batch) * batch.weight, 1)
                part.backward()
                loss += part.item()
            assert not contain_invalid_grad(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            ema.update()
            optimizer.zero_grad()
            losses.append(loss)
        return {"loss": losses, "weights": toy.weights(model), "ema": toy.whole(ema.weights)}

    toy.assert_same(pools(2).call(run, False)[1], toy.plain_run(4))
    toy.assert_same(pools(2).call(run, True)[1], toy.plain_run(4, loss_fn=token_mean))


def test_global_mean_of_nothing_is_zero_and_vectors_are_refused():
    total = torch.zeros((), requires_grad=True)
    global_mean(total, 0).backward()
    assert global_mean(total, 0) == 0 and total.grad == 0
    with pytest.raises(ConfigError, match="Sum each"):
        global_mean(torch.ones(2), 2)


@pytest.mark.parametrize("device", DEVICES)
def test_the_ema_is_sharded_and_can_be_put_in_the_model(pools, device):
    def run():
        x = torch.ones(1, 3, device=init_distributed().device)
        model = toy.shard(toy.net(), "SHARD_GRAD_OP")
        ema, start = EMA(model, 0.75), toy.weights(model)
        assert ema.weights["first.weight"].to_local().shape == (3, 3)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)
            ema.update()
            live = model(x)
            with pytest.raises(ZeroDivisionError), ema.applied():
                averaged = model(x)
                for refused in ema.update, ema.state_dict:
                    with pytest.raises(ConfigError, match="outside"):
                        refused()
                raise ZeroDivisionError
            assert torch.equal(model(x), live)
        return averaged, start

    averaged, start = pools(2, device).call(run)[0]
    expected = toy.net()
    expected.load_state_dict({name: weight + 0.25 for name, weight in start.items()})
    torch.testing.assert_close(averaged, expected(torch.ones(1, 3)))


def test_the_ema_of_bf16_weights_moves_and_gives_them_back_exactly():
    model = nn.Linear(1, 1).bfloat16()
    nn.init.ones_(model.weight)
    model.bias.requires_grad_(False)
    ema = EMA(model, 0.999)
    nn.init.constant_(model.weight, 2)
    ema.update()
    with ema.applied():
        assert model.weight == 1
    assert model.weight == 2
    assert ema.state_dict() == {"weight": pytest.approx(1.001)}
    with pytest.raises(ConfigError, match="another model"):
        ema.load_state_dict(EMA(nn.Linear(2, 1, bias=False)).state_dict())


def test_an_ema_from_before_sharding_is_refused(pools):
    def run():
        ema = EMA(toy.net())
        toy.shard(ema.model)
        with pytest.raises(ConfigError, match="after wrapping"):
            ema.update()

    pools(2).call(run)


def test_a_layer_that_is_unfrozen_later_is_averaged_from_its_old_weight(pools, tmp_path):
    def run(steps, frozen_at_start=True, folder=None):
        def thaw(trainer):
            trainer.model.last.requires_grad_(trainer.step >= 2)

        model = toy.shard(toy.net())
        model.last.requires_grad_(not frozen_at_start)
        trainer = toy.trainer(model, ema_decay=0.8, callbacks=[thaw], checkpoint_dir=folder)
        thaw(trainer), trainer.fit(steps)
        return toy.whole(trainer.ema.weights)

    expected = pools(2).call(run, 6, frozen_at_start=False)[0]
    assert "last.weight" in expected
    torch.testing.assert_close(pools(2).call(run, 6)[0], expected)
    for ranks, steps in (2, 1), (2, 4), (3, 6):
        resumed = pools(ranks).call(run, steps, folder=tmp_path)[0]
    torch.testing.assert_close(resumed, expected)


def test_a_module_without_an_ema_cannot_start_to_train():
    model = {"net": toy.net(), "frozen": toy.net().requires_grad_(False)}
    optimizer = torch.optim.SGD([p for module in model.values() for p in module.parameters()])
    trainer = Trainer(model, optimizer, toy.denoise, make_loader(toy.rows(), 2), ema_decay=0.5)
    model["frozen"].requires_grad_(True)
    with pytest.raises(ConfigError, match="'frozen' was wholly frozen"):
        trainer.fit(1)
