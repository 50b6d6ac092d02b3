from tests.launch.clusters.conftest import network  # noqa: F401
