import shutil
from pathlib import Path

import pytest
from hub_harness import Site
from testhub import Hub


@pytest.fixture
def site(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        yield Site(hub, tmp_path)
        assert hub.violations == []
    shutil.rmtree(tmp_path)  # Together, the tests would leave gigabytes.


@pytest.fixture(params=["xet", "multipart"])
def transport(request, site):
    site.use(request.param)
    return request.param


@pytest.fixture(scope="session")
def download():
    """Fetches files of a public model, and skips the test where the official client cannot.

    With `listed`, it must also be able to list the newest commit, which a mirror may name before it has it.
    """
    from huggingface_hub import hf_hub_download, list_repo_files, model_info

    def fetch(repository, *names, listed=False):
        try:
            if listed:
                list_repo_files(repository, revision=model_info(repository).sha)
            paths = [hf_hub_download(repository, name) for name in names]
        except OSError as error:
            pytest.skip(f"cannot download {repository}: {error}")
        return Path(paths[0]).parent

    return fetch
