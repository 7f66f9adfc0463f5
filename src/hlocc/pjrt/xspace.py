"""Writes timelines as an XSpace, the protocol buffer in which XLA's profiler keeps a trace."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.profiler import ProfileData

from hlocc.ir.printer import quoted

_PICOSECONDS_PER_NANOSECOND = 1000


class Label(NamedTuple):
    """What a viewer shows of an event: its name, and the details that a click opens."""

    name: str
    stats: tuple[tuple[str, str], ...] = ()


class Event(NamedTuple):
    """Times are in nanoseconds since the epoch. Events of one line nest, or do not overlap."""

    label: Label
    start: int
    end: int


class Plane(NamedTuple):
    """One device."""

    number: int
    name: str
    lines: Mapping[str, Sequence[Event]]


def serialized(planes: Sequence[Plane]) -> bytes:
    text = "\n".join(itertools.chain.from_iterable(map(_plane, planes)))
    return bytes(ProfileData.text_proto_to_serialized_xspace(text))


def _plane(plane: Plane) -> Iterator[str]:
    """The plane as a text proto. It lists each name once, and refers to it by number."""
    labels = dict.fromkeys(event.label for events in plane.lines.values() for event in events)
    names = _numbered([label.name for label in labels])
    texts = _numbered([text for label in labels for stat in label.stats for text in stat])
    bodies = {
        label: f"metadata_id: {names[label.name]} "
        + "".join(
            f"stats {{ metadata_id: {texts[key]} ref_value: {texts[value]} }} " for key, value in label.stats
        )
        for label in labels
    }
    yield f"planes {{ id: {plane.number} name: {quoted(plane.name)}"
    for field, table in (("event_metadata", names), ("stat_metadata", texts)):
        for text, number in table.items():
            yield f"{field} {{ key: {number} value {{ id: {number} name: {quoted(text)} }} }}"
    for number, (name, events) in enumerate(plane.lines.items(), 1):
        origin = min(event.start for event in events)
        yield f"lines {{ id: {number} name: {quoted(name)} timestamp_ns: {origin}"
        for label, start, end in events:
            offset, duration = (x * _PICOSECONDS_PER_NANOSECOND for x in (start - origin, end - start))
            yield f"events {{ {bodies[label]}offset_ps: {offset} duration_ps: {duration} }}"
        yield "}"
    yield "}"


def _numbered(texts: Sequence[str]) -> dict[str, int]:
    return {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}
