"""Take the README's screenshot of a real run: `python -m tests.notebook.screenshot`."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.kernel import eventually
from tests.notebook.lab import open_lab

IMAGE = Path(__file__).parents[2] / "nbs/images/dashboard.png"
SETUP = """%%distributed
from sklearn.datasets import load_digits
from torch import nn
from dtrain_nb import FSDPConfig, Trainer, fsdp_wrapper, log, make_loader

digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 8 - 1
rows = [{"x": x, "digit": d} for x, d in zip(images, torch.tensor(digits.target))]
rows, held_out = rows[:1536], rows[1536:1792]

def denoise(model, x, t, digit):
    return model(torch.cat([x, 4 * t, 4 * nn.functional.one_hot(digit, 10)], 1))

def loss_fn(model, batch):
    x, t = batch["x"], torch.rand(len(batch["x"]), 1)
    return (denoise(model, x.lerp(torch.randn_like(x), t), t, batch["digit"]) - x).square().mean()

@torch.no_grad()
def sample(trainer):
    if trainer.step in (1, 5, 20, 60, 200):
        x = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
        digit = torch.tensor([0, 3])
        for t in torch.arange(8, 0, -1) / 8:
            x = x.lerp(denoise(trainer.model, x, t.expand(2, 1), digit), 1 / (8 * t))
        zero, three = (x.view(2, 8, 8).clamp(-1, 1) + 1) / 2
        log(trainer.step, samples={"a zero": zero, "a three": three})

def make_trainer(name, lr, callbacks=()):
    torch.manual_seed(0)
    layers = nn.Linear(75, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64)
    model = fsdp_wrapper(nn.Sequential(*layers), FSDPConfig(mixed_precision_dtype=None))
    optimizer, data = torch.optim.AdamW(model.parameters(), lr), make_loader(rows, 128)
    options = {"eval_data": make_loader(held_out, 128), "eval_every": 25, "callbacks": callbacks}
    return Trainer(model, optimizer, loss_fn, data, name=name, **options)

make_trainer("slow", 3e-4).fit(250)
print("ready")"""
RUN = """%%distributed --background
trainer = make_trainer("fast", lr=4e-3, callbacks=[sample])
trainer.fit(1000)"""
LOWER = """%%distributed
trainer.optimizer.param_groups[0]["lr"] = 1e-3"""
LONG = 1_800_000  # milliseconds

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        open_lab(Path(folder), device_scale_factor=1.6) as lab,
    ):
        lab.command("application:toggle-left-area")
        lab.page.set_viewport_size({"width": 1130, "height": 1500})
        lab.run("%load_ext dtrain_nb\n%dist_init -n 2 --device cpu")
        expect(lab.run(SETUP)).to_contain_text("ready", timeout=LONG)
        lab.clear()
        panel = lab.run(RUN).locator(".dtrain-live")
        expect(panel).to_contain_text("step 60", timeout=LONG)
        lab.run(LOWER)
        expect(panel).to_contain_text("step 200", timeout=LONG)
        plot = panel.locator("img").first
        expect(plot).not_to_have_attribute("src", plot.get_attribute("src"), timeout=LONG)
        box = eventually(panel.locator(".dtrain-values").first.bounding_box)
        lab.page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + box["height"] / 2)
        box = lab.page.locator(".jp-CodeCell").first.bounding_box()
        lab.page.screenshot(path=IMAGE, clip=box | {"height": box["height"] - 4})
