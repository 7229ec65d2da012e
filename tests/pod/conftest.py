import pytest

from tests.pod import images
from tests.pod.kubelet import Kubelet
from tests.pod.node import open_directory, podman
from tests.pod.watchdogs import IMAGE


def remove_containers():
    podman("pod", "rm", "--all", "--force", "--time=0")
    podman("rm", "--all", "--force", "--volumes", "--time=0")
    podman("secret", "rm", "--all")


@pytest.fixture(scope="session", autouse=True)
def _image():
    remove_containers()  # Those of a run that was interrupted.
    images.provide_base()
    images.build_watchdog(IMAGE)
    yield
    remove_containers()
    podman("image", "prune", "--force", "--filter=until=24h")
    podman("system", "migrate")  # Ends the process that holds the account's namespace open.


@pytest.fixture
def kubelet():
    with open_directory() as directory, Kubelet(directory) as kubelet:
        yield kubelet
