from concurrent.futures import ThreadPoolExecutor

import pytest
from support.store_servers import Etcd, Redis


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server.start()


@pytest.fixture(scope="session")
def etcd_server(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server.start()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool
