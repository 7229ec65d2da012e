"""Writes the incidents' JSON Schema from `Incident` and each kind's evidence."""

import json
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ti_watchdog.incident import SCHEMA_VERSION, Damage, Incident, Json, Kind
from ti_watchdog.render.kinds import view_class

FILE = Path(__file__).parents[1] / "watchdog" / "ti_watchdog" / "incident.schema.json"
REQUIRED = [
    *("schema_version", "id", "kind", "status", "confidence", "detected_at", "summary"),
    *("dag_id", "run_id", "task_id", "map_index", "cause", "outcome", "evidence"),
]
# A lost row always has these, which other kinds may leave null.
OF_A_LOSS = {"dag_id": "string", "run_id": "string", "task_id": "string", "map_index": "integer"}


def render_schema() -> str:
    evidence_types = [view_class(kind).evidence_type for kind in Kind]
    definitions = _definitions(Incident, *evidence_types)
    properties = definitions.pop("Incident")["properties"]
    properties["id"]["pattern"] = f"^[{''.join(kind.letter for kind in Kind)}]-[0-9a-f]{{20}}$"
    for name in ("kind", "status", "confidence"):
        properties[name] = definitions.pop(name.capitalize())
    kinds = {kind.short_name: _of_kind(kind, definitions) for kind in Kind}
    resolutions = [each for kind in Kind for each in view_class(kind).resolutions]
    schema = {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "ti-watchdog incident",
        "description": "One shape for the log, the API and exports. "
        "Later releases may add fields and values.",
        "type": "object",
        "required": REQUIRED,
        "properties": {
            "schema_version": {"const": SCHEMA_VERSION},
            "event": {"const": "incident", "description": "On log lines only."},
            "anonymized": {"const": True, "description": "In anonymized exports only."},
            **properties,
            "resolution": {"enum": [*resolutions, None]},
            "evidence": {"type": "object"},
            "damage": {
                "description": " ".join(str(Incident.damage.__doc__).split()),
                "enum": [*Damage, None],
            },
        },
        "allOf": [
            {"if": {"properties": {"kind": {"const": kind}}}, "then": {"$ref": f"#/$defs/{name}"}}
            for kind, name in zip(Kind, kinds, strict=True)
        ],
        "$defs": kinds | definitions,
    }
    return json.dumps(schema, indent=2, ensure_ascii=False) + "\n"


def _definitions(*types: type) -> Json:
    adapter = TypeAdapter(tuple[*types], config=ConfigDict(use_attribute_docstrings=True))
    definitions = adapter.json_schema(union_format="primitive_type_array")["$defs"]
    return {name: _without_noise(definitions[name]) for name in sorted(definitions)}


def _without_noise(schema: Any) -> Any:
    """Titles only repeat the names, and no field is ever left out for a default."""
    if isinstance(schema, list):
        return list(map(_without_noise, schema))
    if isinstance(schema, dict):
        kept = (key for key in schema if key not in ("title", "default"))
        return {key: _without_noise(schema[key]) for key in kept}
    return schema


def _of_kind(kind: Kind, definitions: Json) -> Json:
    view = view_class(kind)
    properties: Json = {}
    if kind is Kind.VANISHED:
        properties |= {name: {"type": json_type} for name, json_type in OF_A_LOSS.items()}
    for name, values in (("cause", view.causes), ("outcome", view.outcomes)):
        if values:
            properties[name] = {"enum": list(values)}
    return {"properties": properties | {"evidence": definitions.pop(view.evidence_type.__name__)}}


if __name__ == "__main__":
    FILE.write_text(render_schema(), encoding="utf-8")
