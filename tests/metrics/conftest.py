import pytest

from dtrain_nb.metrics import logger
from dtrain_nb.runtime import events


@pytest.fixture(autouse=True)
def fresh_logger(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "_logger", logger._Logger())
    yield
    logger._logger.close()
    events.set_carrier(None)
