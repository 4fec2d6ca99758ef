"""Notebook cells on 1, 2 and 3 ranks give the loss and gradients of one plain process."""

from pathlib import Path

from tests.kernel import Kernel


def test_loss_and_gradients_equal_one_process(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})")
        kernel.run("""
            %load_ext dtrain_nb
            import torch
            from dtrain_nb import FSDPConfig, fsdp_wrapper
            from tests import tiny

            batch = tiny.inputs("qwen_image", batch=6)

            def loss_of(model, share):
                inputs = {key: value[share] for key, value in batch.items()}
                return model(**inputs)[0].square().mean()

            plain = tiny.build("qwen_image")
            expected = loss_of(plain, slice(None))
            expected.backward()
        """)
        for size in 1, 2, 3:
            kernel.run(f"%dist_shutdown\n%dist_init -n {size} --device cpu")
            kernel.ranks("""
                config = FSDPConfig(mixed_precision_dtype=None)
                model = fsdp_wrapper(tiny.build("qwen_image"), config)
            """)
            kernel.ranks("""
                loss = loss_of(model, slice(rank, None, world_size))
                loss.backward()
                gradients = {name: p.grad for name, p in model.named_parameters()}
            """)
            kernel.run(f"""
                %dist_pull loss --all
                %dist_pull gradients
                assert len(loss) == {size}
                torch.testing.assert_close(sum(loss) / {size}, expected.detach(), rtol=1e-6, atol=0)
                names = [name for name, p in plain.named_parameters() if p.grad is not None]
                ours = torch.cat([gradients[name].flatten() for name in names])
                theirs = torch.cat([plain.get_parameter(name).grad.flatten() for name in names])
                assert (ours - theirs).norm() < 1e-5 * theirs.norm()
            """)
