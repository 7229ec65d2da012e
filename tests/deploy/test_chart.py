"""What Helm makes of the chart and of the sidecar's values."""

from functools import reduce

import pytest
import yaml

from tests.config.test_as_typed import TEXTS, keys_of_paths
from tests.deploy.charts import (
    CHART,
    EVERYTHING_ON,
    HelmError,
    helm,
    one,
    render,
    sidecar_file,
    triggerer_pod,
)
from ti_watchdog import __version__
from ti_watchdog.config.load import load_settings

pytestmark = pytest.mark.slow

RULES = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
THREE_CLAIMS = ["ti-watchdog", "ti-watchdog-copy-2", "ti-watchdog-copy-3"]


def rules_of(file):
    return [rule for group in file["groups"] for rule in group["rules"]]


def rendered_rules(values):
    return rules_of(one(render(values), "PrometheusRule")["spec"])


@pytest.mark.parametrize("values", [{}, EVERYTHING_ON], ids=["defaults", "everything"])
def test_helm_lint_passes(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_the_defaults_need_no_operator():
    kinds = sorted(each["kind"] for each in render())

    assert kinds == ["ConfigMap", "Deployment", "PersistentVolumeClaim", "Service"]


def claims_of_the_pods(objects):
    specs = (each["spec"] for each in objects if each["kind"] == "Deployment")
    return [
        volume.get("persistentVolumeClaim", {}).get("claimName")
        for spec in specs
        for volume in spec["template"]["spec"]["volumes"] * spec["replicas"]
        if volume["name"] == "state"
    ]


@pytest.mark.parametrize(
    ("values", "mounted", "made"),
    [
        ({}, ["ti-watchdog"], ["ti-watchdog"]),
        ({"replicaCount": 0}, [], ["ti-watchdog"]),
        ({"replicaCount": 3}, THREE_CLAIMS, THREE_CLAIMS),
        (
            {"replicaCount": 3, "persistence": {"existingClaim": "mine"}},
            ["mine", *THREE_CLAIMS[1:]],
            THREE_CLAIMS[1:],
        ),
        ({"replicaCount": 2, "persistence": {"enabled": False}}, [None, None], []),
    ],
)
def test_each_copy_has_a_claim_of_its_own_that_outlives_the_release(values, mounted, made):
    objects = render(values)
    claims = [each["metadata"] for each in objects if each["kind"] == "PersistentVolumeClaim"]

    assert (claims_of_the_pods(objects), [each["name"] for each in claims]) == (mounted, made)
    assert all(each["annotations"] == {"helm.sh/resource-policy": "keep"} for each in claims)


def test_settings_arrive_as_they_were_typed(tmp_path):
    (tmp_path / "values.yaml").write_text(
        "config:\n"
        "  airflow: {name: 'no'}\n"
        "  database: {schema: '012345'}\n"
        "  state: {dir: 12:30}\n"
        "  vanished: {max_run_rows: 3000000, enabled: off}\n"
        "  retention: {max_size: 2000000000}\n"
    )
    objects = render(files=[tmp_path / "values.yaml"])
    (tmp_path / "config.yaml").write_text(one(objects, "ConfigMap")["data"]["config.yaml"])

    got = load_settings(tmp_path / "config.yaml", environment={})
    assert (got.airflow.name, got.database.schema_name) == ("no", "012345")
    assert (got.vanished.max_run_rows, got.vanished.enabled) == (3_000_000, False)
    assert (str(got.state.dir), got.retention.max_size) == ("12:30", 2 * 10**9)


@pytest.mark.parametrize("text", ["012345", "no"])
def test_a_text_that_helm_has_changed_is_refused_by_name(tmp_path, text):
    keys = {*TEXTS, *keys_of_paths()}
    config = {}
    for *sections, last in (key.split(".") for key in keys):
        reduce(lambda parent, name: parent.setdefault(name, {}), sections, config)[last] = "TEXT"
    (tmp_path / "values.yaml").write_text(yaml.safe_dump({"config": config}).replace("TEXT", text))

    with pytest.raises(HelmError) as refusal:
        render(files=[tmp_path / "values.yaml"])
    assert [key for key in keys if key not in str(refusal.value).replace("/", ".")] == []


def test_the_chart_and_the_sidecar_run_this_version():
    pods = [one(render(), "Deployment")["spec"]["template"], triggerer_pod()]

    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {f"ti-watchdog:{__version__}"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 2}, "replicas"),
        ({"database": {"existingSecret": ""}}, "existingSecret"),
        ({"database": {"tls": {"mode": "on"}}}, "verify-full"),
        ({"http": {"port": 80}}, "port"),
        ({"config": {"database": {"url": "mysql://u:p@h/d"}}}, "use database.existingSecret"),
        ({"prometheusRule": {"enabled": True, "scope": "job=x"}}, "scope"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Typo"]}}, "named Typo"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(values)


def test_a_changed_setting_restarts_the_pod():
    def annotations(config):
        deployment = one(render({"config": config}), "Deployment")
        return deployment["spec"]["template"]["metadata"]["annotations"]

    assert annotations({}) != annotations({"poll": {"interval": "9s"}})


@pytest.mark.parametrize("copy", ["ti-watchdog", "ti-watchdog-copy-2"])
def test_selectors_find_the_pod_and_the_service(copy):
    objects = render(EVERYTHING_ON | {"replicaCount": 2})
    pod = one(objects, "Deployment", copy)["spec"]["template"]["metadata"]["labels"].items()
    service = one(objects, "Service")

    assert service["spec"]["selector"].items() <= pod
    assert one(objects, "NetworkPolicy")["spec"]["podSelector"]["matchLabels"].items() <= pod
    monitored = one(objects, "ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= service["metadata"]["labels"].items()


def test_an_empty_list_of_peers_admits_nobody():
    policy = one(render({"networkPolicy": {"enabled": True, "ingressFrom": []}}), "NetworkPolicy")

    assert "Ingress" in policy["spec"]["policyTypes"]
    assert "ingress" not in policy["spec"]


def test_the_charts_rules_are_the_rule_file_narrowed_to_its_own_job():
    [endpoint] = one(render(EVERYTHING_ON), "ServiceMonitor")["spec"]["endpoints"]
    scope = f'namespace="airflow", job="{endpoint["relabelings"][0]["replacement"]}"'

    service = "http://ti-watchdog.airflow.svc:9742"
    for rule, shipped in zip(rendered_rules(EVERYTHING_ON), rules_of(RULES), strict=True):
        expected = shipped["expr"].replace('job=~".+"', scope).replace("http://$1", service)
        if "alert" in rule:
            rule["annotations"]["runbook_url"] = shipped["annotations"]["runbook_url"]
        assert rule == shipped | {"expr": expected}


@pytest.mark.parametrize("values", [{}, {"deployment": {"enabled": False}}])
def test_no_group_has_more_rules_than_mimir_takes(values):
    groups = one(render(EVERYTHING_ON | values), "PrometheusRule")["spec"]["groups"]

    assert 0 < max(len(group["rules"]) for group in groups) <= 20


def test_every_selector_of_the_rule_file_can_be_narrowed():
    for rule in rules_of(RULES):
        assert rule["expr"].count("airflow_watchdog_") == rule["expr"].count('job=~".+"'), rule


def test_alerts_take_a_runbook_address_and_labels_and_can_be_left_out():
    options = {
        "enabled": True,
        "runbookUrl": "https://wiki.example/runbooks",
        "alertLabels": {"team": "data"},
        "disabledAlerts": ["AirflowLongLockWait"],
    }

    alerts = {r["alert"]: r for r in rendered_rules({"prometheusRule": options}) if "alert" in r}

    assert "AirflowLongLockWait" not in alerts
    vanished = alerts["AirflowTaskInstanceVanished"]
    assert vanished["labels"] == {"severity": "critical", "team": "data"}
    assert vanished["annotations"]["runbook_url"] == (
        "https://wiki.example/runbooks#airflowtaskinstancevanished"
    )


def test_for_a_sidecar_the_chart_gives_only_rules_and_dashboard():
    objects = render(EVERYTHING_ON | {"deployment": {"enabled": False}})

    assert sorted(each["kind"] for each in objects) == ["ConfigMap", "PrometheusRule"]
    assert all("job=" not in r["expr"] for r in rules_of(one(objects, "PrometheusRule")["spec"]))
    dashboard = one(objects, "ConfigMap", "ti-watchdog-dashboard")["data"]["ti-watchdog.json"]
    assert dashboard == (CHART / "files" / "dashboard.json").read_text()


def test_the_sidecar_has_nothing_that_could_make_the_pod_unready():
    spec = triggerer_pod()["spec"]
    [container] = spec["containers"]

    assert not [key for key in container if key.endswith("Probe")]
    assert not [mount for mount in container["volumeMounts"] if "subPath" in mount]
    state, url, guard, _logs = spec["volumes"]
    assert state["emptyDir"] == {}
    _sign, *secrets = url["projected"]["sources"]
    assert [each["secret"]["optional"] for each in secrets] == [True, True]
    assert guard["configMap"]["optional"]


def test_the_pod_monitor_and_the_policy_find_the_sidecar():
    pod = triggerer_pod()
    [port] = pod["spec"]["containers"][0]["ports"]
    monitor = sidecar_file("podmonitor.yaml")["spec"]
    policy = sidecar_file("networkpolicy.yaml")["spec"]

    for selector in (monitor["selector"], policy["podSelector"]):
        assert selector["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert policy["ingress"][0]["ports"][0]["port"] == port["name"]
