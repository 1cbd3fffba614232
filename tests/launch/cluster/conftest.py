import pytest

from forge_rl.launch.cluster.session import ray_session


@pytest.fixture(scope="module")
def private_ray():
    """With room for eight workers, whatever the number of cores."""
    with ray_session(None, 8):
        yield
