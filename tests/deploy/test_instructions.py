"""The commands that the manual and the values files give do no harm when pasted."""

import re

from tests.support.programs import CHECKOUT

PLACES = ("*.md", "docs/*.md", "guard/*.md", "deploy/**/*.yaml", "deploy/**/*.txt")
AIRFLOW_UPGRADE = re.compile(r"helm upgrade .*apache-airflow/airflow.*")


def test_every_upgrade_of_airflows_release_keeps_its_chart_version():
    texts = (path.read_text() for place in PLACES for path in CHECKOUT.glob(place))
    commands = [line for text in texts for line in AIRFLOW_UPGRADE.findall(text)]

    assert commands
    # A placeholder fails when left in. An empty variable would mean "the newest".
    assert [line for line in commands if "--version CHART_VERSION" not in line] == []
