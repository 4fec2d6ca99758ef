"""A small job, and the plain one-process loop that the trainer must agree with."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from dtrain_nb import FSDPConfig, Trainer, fsdp_wrapper, make_loader, sample_rand, sample_randn


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(6, 6), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.last = nn.Linear(3, 6), nn.Linear(6, 3)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))

    def forward(self, x):
        return self.last(self.blocks(self.first(x)))


def net(seed=0, dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Net(dropout)


def shard(model, strategy="FULL_SHARD", dtype=None, **options):
    return fsdp_wrapper(model, FSDPConfig(strategy, mixed_precision_dtype=dtype, **options))


def rows(count=17, lengths=(2, 2, 5, 2, 3)):
    """Samples of several shapes."""
    generator = torch.Generator().manual_seed(1)
    return [
        {"x": torch.randn(lengths[i % len(lengths)], 3, generator=generator), "index": i}
        for i in range(count)
    ]


def denoise(model, batch):
    x = batch["x"]
    noisy = x + sample_rand(batch)[:, None, None] * sample_randn(batch, x)
    return (model(noisy) - x).square().mean()


def trainer(model=None, loss_fn=denoise, *, lr=0.02, batch_size=6, accumulation=1, **options):
    """A trainer with a scheduler and clipping, by default on a fresh sharded net."""
    model = shard(net()) if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    data = make_loader(rows(), batch_size, grad_accumulation=accumulation)
    defaults = {"scheduler": schedule(optimizer), "max_grad_norm": 1.0}
    return Trainer(model, optimizer, loss_fn, data, **defaults | options)


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)


def plain_run(steps, model=None, loss_fn=denoise, dataset=None, batch_size=6, lr=0.02, decay=0.8):
    """The same job with torch alone, one backward for each step. The loader only picks samples."""
    model = net() if model is None else model
    data = make_loader(dataset or rows(), batch_size, device="cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler, run = schedule(optimizer), {"loss": [], "grad_norm": [], "ema": weights(model)}
    for _ in range(steps):
        results = [(loss_fn(model, batch), batch) for batch in data.next_step()]
        pairs = [r if isinstance(r, tuple) else (r, len(b["sample_seed"])) for r, b in results]
        loss = sum(mean * count for mean, count in pairs) / sum(count for _, count in pairs)
        optimizer.zero_grad()
        loss.backward()
        run["loss"].append(loss.item())
        run["grad_norm"].append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        scheduler.step()
        for name, weight in weights(model).items():
            run["ema"][name] = decay * run["ema"][name] + (1 - decay) * weight
    return {**run, "weights": weights(model)}


def weights(model):
    return whole(dict(model.named_parameters()))


def whole(tensors):
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu().clone()
        for name, t in tensors.items()
    }


def outcome(trainer):
    ema = {"ema": whole(trainer.ema.weights)} if trainer.ema else {}
    curves = {name: trainer.history[name] for name in ("loss", "grad_norm")}
    return {**curves, **ema, "weights": weights(trainer.model)}


def assert_same(found, expected):
    """Equal up to rounding, in whatever `found` has."""
    torch.testing.assert_close(found, {k: expected[k] for k in found}, rtol=2e-5, atol=2e-6)
