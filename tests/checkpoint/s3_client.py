"""Points s3fs at the tests' server. Ranks and scripts import this, and not the server."""

import os

import fsspec


def connect(port, name):
    """Send this process's S3 requests to loopback. The server tells clients by their `name`."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    fsspec.config.conf["s3"] = {
        "endpoint_url": f"http://localhost:{port}",  # looking up a name needs a thread pool
        "key": name,
        "secret": "dummy",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
