import pytest

from tests.kernel import Kernel


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    """A kernel with two ranks, which it started after using autograd and threads."""
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run("""
            import threading, time, torch
            torch.set_num_threads(2)
            (torch.randn(300, 300, requires_grad=True) @ torch.randn(300, 300)).sum().backward()
            threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
            %load_ext dtrain_nb
            %dist_init -n 2 --device cpu
        """)
        yield kernel
