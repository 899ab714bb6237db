import pytest
from network_hosts import Network, NoNamespacesError


@pytest.fixture
def network(tmp_path):
    try:
        made = Network(tmp_path)
    except NoNamespacesError as error:
        pytest.skip(f"cannot make network namespaces: {error}")
    yield made
    made.close()
