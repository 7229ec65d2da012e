"""How many rows a mapped task must have, as a formula over its inputs' sizes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Output:
    """The size of what another task returned."""

    task_id: str


@dataclass(frozen=True, slots=True)
class Combined:
    combine: Callable[[Sequence[int]], int]
    parts: tuple["Length", ...]


Length = int | Output | Combined | None
"""None where the serialized DAG has a form that we do not know."""


def product(*parts: Length) -> Length:
    return parts[0] if len(parts) == 1 else Combined(math.prod, parts)


def parse_expand_input(expand_input: Any) -> Length:
    """Keep the sizes of an expansion's arguments and none of their values."""
    match expand_input:
        case {"type": "dict-of-lists", "value": {"__var": dict(arguments)}} if arguments:
            return product(*map(_size_of_argument, arguments.values()))
        case {"type": "list-of-dicts", "value": argument}:
            return _size_of_argument(argument)
    return None


def evaluate(length: Length, sizes: Mapping[str, int]) -> int | None:
    match length:
        case Output(task_id):
            return sizes.get(task_id)
        case Combined(combine, parts):
            values = [value for part in parts if (value := evaluate(part, sizes)) is not None]
            return combine(values) if values and len(values) == len(parts) else None
    return length


def producers(length: Length) -> Iterator[str]:
    match length:
        case Output(task_id):
            yield task_id
        case Combined(_, parts):
            for part in parts:
                yield from producers(part)


def _size_of_argument(argument: Any) -> Length:
    match argument:
        case list():
            return len(argument)
        case {"__type": "dict" | "tuple" | "set", "__var": dict() | list() as items}:
            return len(items)
        case {"__type": "xcomref", "__var": reference}:
            return _size_of_reference(reference)
    return None


def _size_of_reference(reference: Any) -> Length:
    match reference:
        case {"type": "map", "arg": source}:
            return _size_of_reference(source)
        case {"type": "zip", "args": list(sources)}:
            combine = max if "fillvalue" in reference else min
            return Combined(combine, tuple(map(_size_of_reference, sources)))
        case {"type": "concat", "args": list(sources)}:
            return Combined(sum, tuple(map(_size_of_reference, sources)))
        case {"task_id": str(task_id), "key": "return_value"} if not reference.get("type"):
            return Output(task_id)
    return None
