"""A script that ends while its upload is under way. Run by `test_remote`."""

import os
import signal
import sys

from dtrain_nb import Checkpointer, init_distributed
from tests.checkpoint.s3_client import connect
from tests.training import toy

port, folder, url, ending = sys.argv[1:]
rank = init_distributed("cpu").rank
connect(port, f"rank-{rank}")


def loss_fn(model, batch):
    if trainer.step == 3 and rank == 0 and ending == "error":
        raise ValueError("a bug in the loss")
    if trainer.step == 2 and rank == 1 and ending == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    return toy.denoise(model, batch)


if ending == "exit":
    Checkpointer(folder, {"extra": {"value": 3}}, remote=url).save(3)
else:
    trainer = toy.trainer(loss_fn=loss_fn, checkpoint_dir=folder, remote=url)
    trainer.fit(5)
