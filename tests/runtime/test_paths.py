"""A cache that is given as a URL makes no local folder."""

from pathlib import Path

import pytest

from dtrain_nb import ConfigError, encode_images, encode_text, encode_videos
from tests import tiny_pipelines


@pytest.mark.parametrize("url", ["s3://bucket/cache", Path("gs://bucket") / "cache"], ids=str)
def test_a_url_is_refused_as_a_cache(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"cache is a URL"):
        encode_text(None, [{"text": "a"}], url, max_length=8)
    for encode in encode_images, encode_videos:
        with pytest.raises(ConfigError, match=r"cache is a URL"):
            encode(tiny_pipelines.build("wan"), tmp_path, url)
    assert not list(tmp_path.iterdir())
