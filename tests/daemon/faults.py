"""What must hold after any fault."""


class Ledger:
    """Loses rows from one run, and checks the daemon's store against them."""

    def __init__(self, airflow, rows=20):
        self.run = airflow.start_run("mapped")
        self.run.produce("make", rows)
        self.run.expand("wait", rows)
        self.lost = []

    def lose(self):
        self.lost.append(len(self.lost))
        self.run.cascade("wait", self.lost[-1])

    def check(self, daemon):
        """No loss is missed, none is invented, and none is stored twice."""
        daemon.expect("open_vanished_task_instances", len(self.lost))
        daemon.settle()
        stored = [
            (i["task_id"], i["map_index"], i["status"], i["occurrence"]) for i in daemon.stored()
        ]
        assert sorted(stored) == [("wait", index, "open", 1) for index in self.lost]
        assert daemon.metric("vanished_task_instances_total") == len(self.lost)
        assert daemon.stderr == ""
