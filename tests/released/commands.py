"""Prints every command's arguments and options as JSON, of the `ti_watchdog` on the path."""

import json

import click

from ti_watchdog.cli import main


def describe(command):
    parameters = command["params"]
    return {
        "arguments": [_parameter(p) for p in parameters if p["param_type_name"] == "argument"],
        "options": {
            spelling: _parameter(p)
            for p in parameters
            if p["param_type_name"] == "option"
            for spelling in (*p["opts"], *p["secondary_opts"])
        },
        "required": [p["opts"][0] for p in parameters if p["required"] and "is_flag" in p],
        "commands": {name: describe(each) for name, each in command.get("commands", {}).items()},
    }


def _parameter(parameter):
    default = parameter["default"]
    return {
        "takes": 0 if parameter.get("is_flag") else parameter["nargs"],
        "repeats": parameter["multiple"],
        "required": parameter["required"],
        "default": default if isinstance(default, str | int) and default else None,
        "choices": dict.fromkeys(parameter["type"].get("choices", ()), True),
    }


def commands():
    return describe(click.Context(main, **main.context_settings).to_info_dict()["command"])


if __name__ == "__main__":
    print(json.dumps(commands()))
