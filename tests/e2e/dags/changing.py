"""A DAG whose second edition adds, removes and reshapes tasks."""

from airflow.sdk import DAG
from steps import Step

EDITION = 1

with DAG("changing"):
    wait = Step(task_id="wait")
    if EDITION == 1:
        wait >> Step(task_id="dropped")
        wait >> Step(task_id="becomes_mapped")
        wait >> Step.partial(task_id="becomes_plain").expand(item=[0, 1])
        wait >> Step.partial(task_id="grows").expand(item=[0])
        wait >> Step.partial(task_id="shrinks").expand(item=[0, 1])
    else:
        wait >> Step(task_id="added")
        wait >> Step.partial(task_id="becomes_mapped").expand(item=[0, 1])
        wait >> Step(task_id="becomes_plain")
        wait >> Step.partial(task_id="grows").expand(item=[0, 1])
        wait >> Step.partial(task_id="shrinks").expand(item=[0])
