"""NeMo's and Lhotse's manifests: one JSON object in each line."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from toolkit.datasets._audio._decoding import Span
from toolkit.datasets._audio._indexes._entry import Entry, Index, seconds
from toolkit.datasets._base._errors import DataError, blame
from toolkit.datasets._bytes import absolute, read_numbered_lines, shown

_Record: TypeAlias = dict[str, Any]

# Lhotse's own tolerance for a supervision at the edge of its cut, in seconds.
_EDGE = 2e-3
_RENDER = "Let Lhotse write the audio first, with CutSet.save_audios"


def kind_of(record: object) -> str | None:
    """Say what a manifest's line describes, by the keys that only that kind has."""
    match record:
        case {"audio_filepath": _} | {"audio_filename": _}:
            return "utterance"
        case {"id": _, "sources": _}:
            return "recording"
        case {"id": _, "recording_id": _}:
            return "supervision"
        case {"id": _, "type": str(kind)} if kind.endswith("Cut"):
            return "cut"
        case {"id": _, "recording": {"sources": _}}:
            return "cut"
    return None


def read_manifests(paths: Sequence[str]) -> Iterator[Index]:
    """Yield each file's utterances. Recordings are utterances unless supervisions are given."""
    kinds = [next((kind_of(record) for _, record in _records(path, 1)), None) for path in paths]
    recordings: dict[Any, _Record] = {}
    for path, kind in zip(paths, kinds, strict=True):
        if kind == "recording" and "supervision" in kinds:
            for number, record in _records(path):
                if kind_of(record) != kind or str(record["id"]) in recordings:
                    problem = f"expected a recording with an id of its own, found {record!r:.200}."
                    raise DataError(problem, file=shown(path), line=number)
                recordings[str(record["id"])] = record
    for path, kind in zip(paths, kinds, strict=True):
        if kind == "recording" and "supervision" in kinds:
            continue
        entries = []
        for number, record in _records(path):
            try:
                entries.append(_entry(record, number, recordings))
            except DataError as error:
                blame(error, file=shown(path), line=number)
                raise
        own, current = os.path.dirname(absolute(path)), os.getcwd()
        yield Index(shown(path), entries, (own, current) if kind == "utterance" else (current, own))


def _records(path: str, most: int | None = None) -> Iterator[tuple[int, Any]]:
    for number, line in read_numbered_lines(path, dataset=None)[:most]:
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            is_list = number == 1 and line.startswith("[")
            hint = " Save the list's items one to a line." if is_list else ""
            hint += " For Kaldi's files, give their folder." if path.endswith(".scp") else ""
            raise DataError(
                f"expected one JSON object in each line, found {line!r:.100} "
                f"({getattr(error, 'msg', 'it is too large')}).{hint}",
                file=shown(path),
                line=number,
            ) from None


def _entry(record: Any, line: int, recordings: dict[str, _Record]) -> Entry:
    match kind_of(record):
        case "utterance":
            return _nemo(record, line)
        case "recording":
            whole = {"id": record["id"], "start": 0, "duration": record.get("duration")}
            return _lhotse(whole, record, [], line)
        case "supervision" if (name := str(record["recording_id"])) in recordings:
            return _lhotse(record, recordings[name], [{**record, "start": 0}], line)
        case "supervision":
            raise DataError(
                f"expected the recording {record['recording_id']!r:.100}, which no manifest has. "
                "Give both manifests, as [recordings, supervisions]."
            )
        case "cut" if (
            record.get("type") in ("MonoCut", "MultiCut", "Cut") and "recording" in record
        ):
            return _lhotse(record, record["recording"], record.get("supervisions", []), line)
        case "cut":
            raise DataError(
                f"expected a MonoCut or a MultiCut with its recording, found the type "
                f"{record.get('type')!r:.50}. {_RENDER}."
            )
    raise DataError(
        f"expected an object with NeMo's audio_filepath, or a cut, recording or supervision of "
        f"Lhotse's; found {record!r:.200}."
    )


def _nemo(record: _Record, line: int) -> Entry:
    path = _text(record, "audio_filepath") or _text(record, "audio_filename")
    if not path:
        raise DataError("expected a path as audio_filepath, found none.")
    start = seconds(record.get("offset") or 0, "offset")
    # NeMo takes a duration of 0 to be the whole file.
    duration = seconds(record.get("duration") or 0, "duration") or None
    text = _text(record, "text")
    speaker = record.get("speaker", record.get("speaker_id"))
    return Entry(
        f"{shown(path)}@{start}" if start else shown(path),
        line,
        os.path.expanduser(path),
        Span(start, duration),
        _text(record, "normalized_text") if text is None else text,
        None if speaker is None else str(speaker),
    )


def _lhotse(part: _Record, recording: Any, supervisions: Any, line: int) -> Entry:
    """Describe the `part` of a recording that a cut or a supervision names."""
    if not isinstance(supervisions, list) or not all(isinstance(x, dict) for x in supervisions):
        raise DataError(f"expected a list of supervisions, found {supervisions!r:.100}.")
    source, channels, rate = _source(recording, part.get("channel"))
    span = Span(
        seconds(part.get("start"), "start"), seconds(part.get("duration"), "duration"), channels
    )
    try:
        times = [(float(x["start"]), float(x["start"] + x["duration"])) for x in supervisions]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DataError("expected a start and a duration in each supervision.") from None
    in_order = [supervisions[at] for at in sorted(range(len(times)), key=times.__getitem__)]
    texts = [text for each in in_order if (text := _text(each, "text")) is not None]
    speakers = dict.fromkeys(str(x["speaker"]) for x in in_order if x.get("speaker") is not None)
    return Entry(
        str(part["id"]),
        line,
        source,
        span,
        " ".join(texts) if texts and len(texts) == len(in_order) else None,
        " ".join(speakers) or None,
        rate,
        any(start < -_EDGE or end > (span.duration or 0) + _EDGE for start, end in times),
    )


def _source(recording: Any, channel: Any) -> tuple[str, tuple[int, ...] | None, int]:
    """Return the file or command that has the wanted channels, their places in it, and its rate."""
    match recording:
        case {"transforms": [_, *_] as transforms}:
            raise DataError(
                f"expected a recording as it is stored, found the transforms {transforms!r:.100}. "
                f"{_RENDER}, or use the audio options resample and pre_process."
            )
        case {"sources": list(sources), "sampling_rate": int(rate)} if 0 < rate < 1 << 31:
            pass
        case _:
            raise DataError(f"expected sources and a sampling_rate, found {recording!r:.200}.")
    wanted = channel if isinstance(channel, list) else [channel]
    for source in sources:
        match source:
            case {
                "type": "file" | "url" | "command" as kind,
                "channels": list(had),
                "source": str(at),
            }:
                at = f"{at} |" if kind == "command" else at
                if channel is None and len(sources) == 1:
                    return at, None, rate
                if wanted and all(each in had for each in wanted):
                    return at, tuple(map(had.index, wanted)), rate
    raise DataError(
        f"expected one file, URL or command with the channel {channel}, found the sources "
        f"{sources!r:.200}. {_RENDER}."
    )


def _text(record: _Record, key: str) -> str | None:
    if not isinstance(value := record.get(key), str | None):
        raise DataError(f"expected text as {key}, found {value!r:.100}.")
    return value
