import pytest

from tests.support.hosts import Network


@pytest.fixture(scope="package")
def network():
    """Three hosts that accept ssh. As on many machines, one interface has the same address on all of them."""
    with Network(3) as network:
        for host in network:
            host.shell(
                "ip link add docker0 type bridge; ip address add 10.88.0.1/24 dev docker0;"
                "ip link set docker0 up; ip link set eth0 down;"
                "ip link set eth0 name fabric; ip link set fabric up"
            )
        network.start_sshd()
        yield network
