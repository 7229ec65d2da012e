import pytest

from tests.support.receiver import Receiver
from tests.support.slack import Slack


@pytest.fixture
def slack_of(cleanup):
    """`slack_of(watch)`: a Slack that is told of every change from then on."""
    return lambda watch: Slack(watch.store, cleanup.enter_context(Receiver()))
