import os
import signal

import pytest

from common.settings import ServeSettings
from common.system.resources import collect_garbage_rarely, settle_memory
from tests.support.cluster import Cluster, RedisServer
from tests.support.fork_server import FORK_SERVER

collect_garbage_rarely()
# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
for name in ServeSettings.model_fields:
    os.environ.pop(name.upper(), None)


def pytest_collectstart():
    """Keep test modules from starting torch's threads. A worker forked later would wait for them forever."""
    import torch

    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    from tests.support.slow import slow_tests

    for item in slow_tests(items):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    settle_memory()  # or each collection would walk through all that the tests have imported


@pytest.fixture(autouse=True, scope="session")
def _assets(tmp_path_factory):
    """Keep converted files out of the user's own cache."""
    from huggingface_hub import constants

    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(autouse=True, scope="session")
def _fork_server(_assets):
    """Start the fork server now, when all is imported and no test has started a thread or patched anything."""
    FORK_SERVER.start("fork")
    yield
    FORK_SERVER.stop()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    from tests.support.checkpoints import save_tiny  # not at the top, where xdist's controller would wait for it

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def redis_server():
    server = RedisServer()
    yield server
    server.close()


@pytest.fixture
def cluster(tmp_path, tiny):
    """A Redis, to which the test adds its own processes."""
    with Cluster(tmp_path, tiny) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, tiny):
    with Cluster(tmp_path_factory.mktemp("shared"), tiny) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def api(shared_cluster):
    """An API with one worker, for tests that harm neither."""
    shared_cluster.worker()
    api = shared_cluster.api()
    assert api.workers()
    return api


@pytest.fixture(scope="session")
def agent_cluster(tmp_path_factory):
    """A cluster whose model follows the script of `tests.support.reciting.save_agent`."""
    from tests.support.reciting import AGENT_CONTEXT, save_agent

    folder = tmp_path_factory.mktemp("agent")
    with Cluster(folder, save_agent(folder / "model")) as cluster:
        cluster.worker(max_batch_total_tokens=2 * AGENT_CONTEXT)
        yield cluster


@pytest.fixture(scope="session")
def agent_api(agent_cluster):
    return agent_cluster.api()
