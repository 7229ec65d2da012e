"""So many tasks below one that their names do not fit in one argument of a program."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, chain
from steps import Step

with DAG("chain"):
    links = [EmptyOperator(task_id=f"load_partition_of_the_warehouse_{n:04}") for n in range(5000)]
    chain(Step(task_id="victim"), *links)
