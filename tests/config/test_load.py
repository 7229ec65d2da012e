"""Where settings come from, Airflow's own variables included, and how a wrong one is reported."""

from datetime import timedelta

import pytest
from click.testing import CliRunner

from tests.support.daemon import environment, in_process
from tests.support.programs import CHECKOUT
from ti_watchdog.cli import main
from ti_watchdog.config.example import render_example
from ti_watchdog.config.load import load_settings
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import ConfigError

EXAMPLE = CHECKOUT / "config.example.yaml"
URL = "mysql://watchdog:Passw0rd@db/airflow"


def test_the_example_file_shows_every_setting_with_its_default():
    assert EXAMPLE.read_text() == render_example(), "run: make config-example"
    assert load_settings(EXAMPLE, environment={}) == Settings()


def test_a_section_may_be_empty(tmp_path):
    (tmp_path / "config.yaml").write_text("poll:\ndatabase:\n  tls:\n    # mode: require\n")

    assert load_settings(tmp_path / "config.yaml", environment={}) == Settings()


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("poll: {interval: 1s}\ntriggers: {capacity: 5, heartbeat_limit: 1m}\n")
    environment = {"TI_WATCHDOG__POLL__INTERVAL": "2s", "TI_WATCHDOG__TRIGGERS__CAPACITY": "6"}
    settings = load_settings(file, {"poll.interval": "3s"}, environment)

    assert (
        settings.poll.interval,
        settings.triggers.capacity,
        settings.triggers.heartbeat_limit,
    ) == (
        timedelta(seconds=3),
        6,
        timedelta(minutes=1),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("poll:\n  intervall: 5s", "unknown setting poll.intervall"),
        ("poll:\n  interval: soon", "bad value for poll.interval"),
        ("poll:\n  interval: 0s", "at least 10ms"),
        ("poll: 5s", "expected a section"),
        ("vanished:\n  max_run_rows: on", "expected a whole number"),
        ("http:\n  listen: everywhere", "HOST:PORT"),
        ("poll: {}\npoll: {}", "given twice"),
        (f"database:\n  url: [{URL}]", "bad value for database.url"),
        (f"database:\n  url:{URL}: x", "unknown setting"),
        (f'database:\n  url: "{URL}', "line 2"),
        ("database:\n  url: mysql://watchdog:Passw0rd@Passw0rd@db/airflow", "%40"),
        ("database:\n  url: oracle://watchdog:Passw0rd@db/airflow", "oracle"),
        ("", "no database URL"),
    ],
)
def test_invalid_configuration_ends_run_with_one_line(tmp_path, monkeypatch, text, cause):
    monkeypatch.delenv("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", raising=False)
    (tmp_path / "config.yaml").write_text(text)
    result = CliRunner().invoke(main, ["run", "--config", tmp_path / "config.yaml"])

    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert "Passw0rd" not in result.stderr


NEW, OLD = "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "AIRFLOW__CORE__SQL_ALCHEMY_CONN"


def source(environment):
    database = load_settings(environment=environment).database
    if database.url:
        return database.url.get_secret_value()
    return database.url_file and str(database.url_file)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({OLD: "old"}, "old"),
        ({OLD: "old", NEW: "new"}, "new"),
        ({OLD: "old", NEW: ""}, "old"),
        ({OLD: "${USER}:$PASSWORD@$UNSET", "USER": "u", "PASSWORD": "p"}, "u:p@$UNSET"),
        ({NEW: "new", f"{NEW}_CMD": "cat /url"}, "new"),
        ({OLD: "old", f"{NEW}_CMD": "/bin/cat '/my url'"}, "/my url"),
        ({f"{OLD}_CMD": "cat /url", f"{OLD}_SECRET": "url"}, "/url"),
        ({OLD: "old", f"{NEW}_CMD": "cat /url | base64 -d"}, None),
        ({OLD: "old", f"{NEW}_CMD": "cat 'unclosed"}, None),
        ({OLD: "old", f"{NEW}_SECRET": "url"}, None),
        ({f"{NEW}_CMD": "cat /url", "TI_WATCHDOG__DATABASE__URL_FILE": "/ours"}, "/ours"),
        ({f"{NEW}_CMD": "cat /url", "TI_WATCHDOG__DATABASE__URL": "ours"}, "ours"),
    ],
)
def test_the_first_variable_that_airflow_would_take_decides(environment, expected):
    assert source(environment) == expected


@pytest.mark.parametrize(("variable", "schema"), [(OLD, "old"), (NEW, None)])
def test_the_old_schema_variable_goes_with_the_old_url_variable(variable, schema):
    environment = {variable: "url", "AIRFLOW__CORE__SQL_ALCHEMY_SCHEMA": "old"}

    assert load_settings(environment=environment).database.schema_name == schema


@pytest.mark.parametrize("variable", [f"{NEW}_CMD", f"{NEW}_SECRET", f"{OLD}_CMD"])
def test_a_form_that_cannot_be_read_is_named_and_neither_run_nor_shown(
    monkeypatch, tmp_path, variable
):
    monkeypatch.delenv(NEW, raising=False)
    monkeypatch.setenv(variable, f"touch {tmp_path}/Passw0rd")

    result = in_process("run", "--check-config")

    assert result.exit_code == 2
    assert f"Airflow gets it through {variable}," in result.stderr
    assert "database.url_file" in result.stderr
    assert "Passw0rd" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["http.external_url", "airflow.ui_url"])
def test_an_address_for_links_is_kept_ready_for_a_path_and_holds_no_secret(key):
    def loaded(text):
        section, name = key.split(".")
        return getattr(getattr(load_settings(None, {key: text}, {}), section), name)

    for address in ("https://example.com", "http://[::1]:8080/a/b", "http://air_flow:8080"):
        assert loaded(address) == loaded(f"{address}/") == address
    for text in ("example.com", "ftp://a", "http://u:SECRET@a", "http://a?SECRET", "http://a/b c"):
        with pytest.raises(ConfigError, match=f"{key}.*expected an http") as refusal:
            loaded(text)
        assert "SECRET" not in str(refusal.value)


def test_a_variable_names_the_file_unless_the_flag_does(tmp_path):
    good, bad = tmp_path / "good.yaml", tmp_path / "bad.yaml"
    good.write_text(f"database: {{url: '{URL}'}}")
    bad.write_text("poll: {interval: often}")

    def checked(named, *flags):
        env = environment(TI_WATCHDOG_CONFIG=str(named))
        return CliRunner().invoke(main, ["run", "--check-config", *flags], env=env).output

    assert checked(good) == checked(bad, "--config", good) == "The settings are valid.\n"
    assert f"poll.interval (from {bad})" in checked(bad)
    assert "cannot read" in checked(tmp_path / "absent.yaml")
    assert "no database URL" in checked("")
