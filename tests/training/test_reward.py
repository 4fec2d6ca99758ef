"""Flow-GRPO through `make_rollouts`, and in a loop of the user's own."""

import pytest
import torch
from diffusers import QwenImageTransformer2DModel

from dtrain_nb import FSDPConfig, fsdp_wrapper


def own_loop(**options):
    """The ratios of each update, in two rounds of a loop that calls the sharded model itself."""
    torch.manual_seed(0)
    shape = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16}
    model = QwenImageTransformer2DModel(
        in_channels=4, out_channels=1, joint_attention_dim=16, axes_dims_rope=(4, 6, 6), **shape
    )
    model = fsdp_wrapper(model, FSDPConfig(**{"mixed_precision_dtype": None, **options}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(torch.distributed.get_rank())
    prompts, ratios = torch.eye(6, 16)[:, None], []

    def policy(x, t):
        time, sizes = x.new_full((6,), t), [[(1, 4, 4)]] * 6
        velocity = model(x, prompts, timestep=time, img_shapes=sizes).sample
        return torch.distributions.Normal(x - velocity / 2, 0.35)

    for _ in range(2):
        x, steps = torch.randn(6, 16, 4), []
        with torch.no_grad():
            for t in 1.0, 0.5:
                step = policy(x, t)
                chosen = step.sample()
                steps.append((x, t, chosen, step.log_prob(chosen).sum((1, 2))))
                x = chosen
        for x, t, chosen, sampled in steps:
            ratio = (policy(x, t).log_prob(chosen).sum((1, 2)) - sampled).exp()
            (ratio * torch.randn(6)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ratios.append(ratio.detach())
    return ratios


@pytest.mark.timeout(900)  # for a cold inductor cache
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "full"},
        {"mixed_precision_dtype": torch.bfloat16, "compile": True},
    ],
    ids=["recomputed", "compiled"],
)
def test_an_own_loops_ratio_is_exactly_one_at_the_first_update(pools, options):
    for ratios in pools(2).call(own_loop, **options):
        assert [(ratio == 1).sum() for ratio in ratios] == [6, 0, 6, 0]
