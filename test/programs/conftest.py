from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def download():
    """Fetches files of a public model, and skips the test on a machine that cannot reach the Hub."""
    from huggingface_hub import hf_hub_download

    def fetch(repository, *names):
        try:
            paths = [hf_hub_download(repository, name) for name in names]
        except OSError as error:
            pytest.skip(f"cannot download {repository}: {error}")
        return Path(paths[0]).parent

    return fetch
