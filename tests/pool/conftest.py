import pytest

from tests.pool.night import STEPS, night_in
from tests.training import toy


@pytest.fixture
def night(tmp_path):
    yield from night_in(tmp_path)


@pytest.fixture(scope="session")
def undisturbed(pools):
    """The losses of the night's run on two ranks, which one plain process confirms."""
    losses, _ = pools(2).call(lambda: list(toy.trainer().fit(STEPS)["loss"]))
    toy.assert_same({"loss": losses}, toy.plain_run(STEPS))
    return losses
