"""Each format keeps names as text, and holds a mass loss."""

import csv
import io
import re

import pytest
from markdown_it import MarkdownIt

from tests.support.scene import EXPORT_FORMATS, commit, loss
from ti_watchdog.render.reports import Totals
from ti_watchdog.store.store import Store


def test_no_output_steers_a_terminal_or_holds_a_secret(incidents, scene):
    outputs = [incidents("list"), incidents("show", *(each.id for each in scene.all.values()))]
    outputs += [incidents("export", "--format", form) for form in EXPORT_FORMATS]
    for output in outputs:
        assert "onerror" in output.stdout
        assert not re.search("\x1b|\u202e|SECRET|s3cret", output.stdout)


@pytest.mark.parametrize("separator", ",;")
def test_no_csv_cell_is_a_formula(incidents, separator):
    text = incidents("export", "--format", "csv").stdout
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    assert len(rows) == 8
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))} <= {"-1"}


def test_names_stay_text_in_markdown(incidents, scene):
    text = incidents("export", "--format", "markdown").stdout
    html = MarkdownIt().enable("table").render(text)
    assert "<img" not in html
    assert "@x" not in text.partition("```")[0]
    assert html.count("<h2>") == len(scene.all)
    assert '<code class="language-sql">UPDATE task_instance' in html


def test_exports_hold_every_incident_of_a_mass_loss(incidents, scene_copy, tmp_path):
    many = [loss(number) for number in range(1200)]
    commit(Store(scene_copy), many)
    for name in ("all.jsonl", "all.csv", "all.html"):
        incidents("export", "--run", "run_1", "-o", tmp_path / name)
        ids = set(re.findall(r"v-[0-9a-f]{20}", (tmp_path / name).read_text()))
        assert ids == {incident.id for incident in many}
    report = incidents("export", "--format", "markdown").stdout
    assert "1,204 lost task instances" in report
    assert len(report) < 65536


def test_a_mass_loss_crowds_no_other_run_or_kind_out_of_the_examples(scene):
    totals = Totals(examples=4)
    for incident in (*map(loss, range(50)), scene.sales, scene.deadlock):
        totals.add(incident)
    assert len(totals.examples) == 4
    assert {scene.sales.id, scene.deadlock.id} < {each.id for each in totals.examples}
