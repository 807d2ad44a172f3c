"""Segments as the speech recognizer RASR (Sprint) computes them, while it runs.

RASR loads `_child/toolkit_sprint.py`, which sends each segment here.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import selectors
import shlex
import signal
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, MissingFileError, blaming
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Spec
from toolkit.datasets._bytes._paths import FilePath, absolute, as_paths
from toolkit.datasets._core._checks import infer_spec
from toolkit.datasets._core._rows import Fingerprint, digest
from toolkit.datasets._core._tags import decode_tags
from toolkit.datasets._dataset import DatasetOptions
from toolkit.datasets._order import Order
from toolkit.datasets._stream_source import Items, StreamSource
from toolkit.datasets._text._vocabulary import (
    BYTE_LABELS,
    Cleaning,
    Vocabulary,
    as_cleaner,
    as_vocabulary,
    label_spec,
    read_symbol_list,
)

_MODULE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_child")
_MODULE = "toolkit_sprint"
_SIZE = struct.Struct("<I")
_LONGEST_HEADER = 1 << 24
_OUTPUT_KEPT = 4000
_POLL_SECONDS = 0.2
_READ_BYTES = 1 << 20
# Leads the process group, and kills it when its input closes: when we end, however that happens.
_KEEPER = ("/bin/sh", "-c", "read _; kill -KILL 0")


class Message(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Array]


class Rasr:
    """A running RASR. Leaving the `with` block ends it, and all that it started."""

    def __init__(self, command: Sequence[str], *, folder: str, timeout: float | None) -> None:
        self._command, self._folder = list(command), folder
        self._timeout = math.inf if timeout is None else timeout
        self._received, self._output = bytearray(), b""
        self._last_segment: str | None = None
        self._pid = os.getpid()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Rasr":
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A forked copy must not end the parent's RASR.
            self._cleanup.close()

    def receive(self) -> Message:
        """Return the next message. One of the kind "exit" means that RASR has ended well."""
        (size,) = _SIZE.unpack(self._take(_SIZE.size))
        try:
            header = json.loads(self._take(size if size <= _LONGEST_HEADER else 0))
            arrays = {key: self._array(dtype, shape) for key, dtype, shape in header["arrays"]}
        except (ValueError, KeyError, TypeError):
            raise self._failure("sent something that is no message of the toolkit's") from None
        self._last_segment = header.get("name") or self._last_segment
        if header["kind"] == "exit":
            deadline = time.monotonic() + self._timeout
            while self._process.poll() is None:
                self._wait(deadline)
            if self._process.returncode:
                raise self._failure(self._ending())
        return Message(header, arrays)

    def _start(self) -> None:
        self._pipe, theirs = os.pipe()
        self._cleanup.callback(os.close, self._pipe)
        with open(theirs, "wb"), open(os.devnull, "rb") as unused:
            keeper = subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, process_group=0)
            self._cleanup.enter_context(keeper)
            self._command += _module_arguments(theirs, unused.fileno())
            # RASR finds the module by its pymod-path; programs that stand in for it need this.
            paths = filter(None, [os.environ.get("PYTHONPATH"), _MODULE_FOLDER])
            try:
                self._process = subprocess.Popen(
                    self._command,
                    cwd=self._folder,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(theirs, unused.fileno()),
                    process_group=keeper.pid,
                )
                self._cleanup.enter_context(self._process)
                self._cleanup.callback(self._process.kill)
            except OSError as error:
                kind = MissingFileError if isinstance(error, FileNotFoundError) else DataError
                problem = f"RASR cannot be started: {error.strerror}. Check sprintTrainerExecPath."
                raise kind(problem, file=self._command[0]) from None
            finally:
                self._cleanup.callback(_kill_group, keeper.pid)
        self._selector = self._cleanup.enter_context(selectors.PollSelector())
        self._selector.register(self._pipe, selectors.EVENT_READ)
        self._selector.register(self._process.stdout or -1, selectors.EVENT_READ)

    def _array(self, dtype: str, shape: list[int]) -> Array:
        content = self._take(np.dtype(dtype).itemsize * math.prod(shape))
        return np.frombuffer(content, dtype).reshape(shape)

    def _take(self, size: int) -> bytearray:
        deadline = time.monotonic() + self._timeout
        while len(self._received) < size:
            # Asked first, so that whatever it wrote before it ended is still read.
            has_ended = self._process.poll() is not None
            if not self._wait(deadline) and has_ended:
                raise self._failure(f"{self._ending()} before the end of its corpus")
        content = self._received[:size]
        del self._received[:size]
        return content

    def _wait(self, deadline: float) -> bool:
        """Read what RASR has written, and say whether any of it was data."""
        before = len(self._received)
        events = self._selector.select(_POLL_SECONDS if self._selector.get_map() else 0.005)
        for key, _ in events:
            if not (content := os.read(key.fd, _READ_BYTES)):
                self._selector.unregister(key.fd)
            elif key.fd == self._pipe:
                self._received += content
            else:
                self._output = (self._output + content)[-_OUTPUT_KEPT:]
        has_data = len(self._received) > before
        if not has_data and time.monotonic() > deadline:
            raise self._failure(
                f"gave no data for {self._timeout:g} s, and was stopped. If it is only slow, raise "
                "the dataset's timeout"
            )
        return has_data

    def _ending(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with the status {status}"

    def _failure(self, what: str) -> DataError:
        output = self._output.decode(errors="replace").strip()
        # No tag: the last segment arrived whole, so it is not the one to blame.
        progress = f" Its last segment was {self._last_segment!r}." if self._last_segment else ""
        said = f"Its last output:\n{output}" if output else "It printed nothing; see its log."
        return DataError(f"RASR {what}.{progress}\nCommand: {shlex.join(self._command)}\n{said}")


def _module_arguments(to_us: int, from_us: int) -> list[str]:
    """Return what RETURNN passes, with our module in the place of its own."""
    settings = {
        "python-segment-order": "true",
        "python-segment-order-pymod-path": _MODULE_FOLDER,
        "python-segment-order-pymod-name": _MODULE,
        "use-data-source": "false",
        "trainer": "python-trainer",
        "pymod-path": _MODULE_FOLDER,
        "pymod-name": _MODULE,
        "pymod-config": f"action:ExternSprintDataset,c2p_fd:{to_us},p2c_fd:{from_us}",
    }
    return [f"--*.{name}={value}" for name, value in settings.items()]


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


_Arguments: TypeAlias = str | Sequence[str | Callable[[], str]]
_OPTIONS_OF_RASR = ("seq_ordering", "repeat_epoch", "unique_seq_tags", "seq_order_seq_lens_file")


class ExternSprintDataset(StreamSource):
    """Starts RASR for each epoch, and reads its segments in RASR's order, as a stream.

    The keys are "data", and what RASR gives of "classes" (the alignment), "orth" (the text's UTF-8
    bytes) and "speaker_name".

    RASR is given the seed, `partition_epoch` and the filter, and in a `MetaDataset` the control
    dataset's order. It also runs up to its first segment when the dataset is built. It loads one
    module of ours, which needs only Python 3.8 and NumPy. If it dies, ends early or hangs, the
    error has its command and last output. It ends with the process that started it. Every worker
    and rank runs its own over the whole epoch, so store the segments once with `toolkit data dump`.

    Args:
        sprintTrainerExecPath: RASR's `nn-trainer`, or a list of a program and its arguments.
        sprintConfigStr: Its arguments, as one text or a list. A function stands for what it
            returns, and `$NAME` for that variable.
        partitionEpoch: An older name of `partition_epoch`.
        input_stddev: Divides the features.
        reduce_target_factor: The alignment has one label for this many frames.
        orth_post_process: Applied to the text first: a function, a name such as "lowercase", or
            a list of them.
        bpe: The options of a `BytePairEncoding`. Adds the key "bpe".
        orth_vocab: A vocabulary, or a dict that describes one. Adds the key "orth_classes".
        target_maps: For a key that RASR gives as text, a dict from text to id, or a file of one
            text per line. The id is repeated for every frame.
        str_add_final_zero: Adds each text again with a zero at its end, as "orth0" and so on.
        suppress_load_seqs_print: RETURNN's; nothing is printed anyway.
        timeout: Seconds without data after which RASR is taken to hang. None waits for ever.
    """

    vocabularies: Mapping[str, Vocabulary]

    def __init__(
        self,
        sprintTrainerExecPath: FilePath | Sequence[FilePath],
        sprintConfigStr: _Arguments | Callable[[], _Arguments],
        partitionEpoch: int | None = None,
        *,
        input_stddev: float = 1.0,
        reduce_target_factor: int = 1,
        orth_post_process: Cleaning = None,
        bpe: Vocabulary | Mapping[str, Any] | None = None,
        orth_vocab: Vocabulary | Mapping[str, Any] | None = None,
        target_maps: Mapping[str, FilePath | Mapping[str, Any]] | None = None,
        str_add_final_zero: bool = False,
        suppress_load_seqs_print: bool = False,
        timeout: float | None = 1800,
        **options: Unpack[DatasetOptions],
    ) -> None:
        if partitionEpoch:
            if options.get("partition_epoch") not in (None, 1):
                raise ToolkitValueError("Expected partitionEpoch or partition_epoch, found both.")
            options["partition_epoch"] = partitionEpoch
        super().__init__(**options)
        self._command = [*_program(sprintTrainerExecPath, self.name), *_arguments(sprintConfigStr)]
        for option in self._order_options.given():
            if option in _OPTIONS_OF_RASR and run_version() >= 3:
                raise ToolkitValueError(
                    f"Dataset {self.name!r} cannot apply {option}, since RASR decides the order. "
                    "Leave it out, and set the order in sprintConfigStr."
                )
        # A function often returns the path of a copy on this node, which a resume will not have.
        given = [sprintConfigStr] if isinstance(sprintConfigStr, str) else sprintConfigStr
        self._fixed_arguments = [] if callable(given) else [x for x in given if not callable(x)]
        for option, value in ("input_stddev", input_stddev), ("timeout", timeout or 1):
            if not isinstance(value, Real) or value <= 0:
                raise ToolkitValueError(f"Expected a positive number as {option}, found {value!r}.")
        self._folder, self._timeout = os.getcwd(), timeout
        self._stddev, self._adds_zero = input_stddev, str_add_final_zero
        self._frames_per_label = whole_number(
            reduce_target_factor, "reduce_target_factor", dataset=self.name, minimum=1
        )
        self._clean = as_cleaner(orth_post_process, option="orth_post_process")
        with blaming(dataset=self.name):
            self.vocabularies = {
                key: as_vocabulary(vocabulary, option=key)
                for key, vocabulary in {"bpe": bpe, "orth_classes": orth_vocab}.items()
                if vocabulary
            }
            self._maps = {
                key: ids
                if isinstance(ids, Mapping)
                else read_symbol_list(ids, characters=False).ids
                for key, ids in (target_maps or {}).items()
            }
        self.spec = self._find_spec()

    def _data_fingerprint(self) -> Fingerprint:
        return {"sprintConfigStr": digest(" ".join(map(str, self._fixed_arguments)))}

    def _read_epoch(self, epoch: int, order: Order, tags: list[str] | None) -> Items:
        with contextlib.closing(self._messages(epoch, order, tags)) as messages:
            start = next(messages)
            for index, segment in enumerate(messages):
                tag = segment.header["name"] or f"seq-{index}"
                rng = order.rng(epoch, index, 0, 1)
                yield tag, functools.partial(self._arrays, segment, tag, start, rng)

    def _messages(
        self, epoch: int, order: Order, tags: list[str] | None
    ) -> Generator[Message, None, None]:
        """Yield RASR's "init", and then its segments."""
        with contextlib.ExitStack() as stack, blaming(dataset=self.name):
            settings: dict[str, object] = {"seed": order.seed(epoch) - 1}
            if tags is None and (parts := order.partition_epoch) > 1:
                settings["corpus.partition"] = parts
                settings["corpus.select-partition"] = (epoch - 1) % parts
            if tags is not None:
                settings["corpus.segment-order-shuffle"] = "false"
                file = _segment_list(tags, stack)
                settings["corpus.segments.file"] = settings["corpus.segment-order"] = file
            elif order.tag_filter is not None:
                listed = decode_tags(order.tag_filter.tags)
                settings["corpus.segments.file"] = _segment_list(listed, stack)
            command = [*self._command, *(f"--*.{key}={value}" for key, value in settings.items())]
            rasr = stack.enter_context(Rasr(command, folder=self._folder, timeout=self._timeout))
            while (message := rasr.receive()).header["kind"] != "exit":
                yield message

    def _find_spec(self) -> dict[str, Spec]:
        """RASR announces only its dimensions, so the first segment has to show the keys."""
        with contextlib.closing(self._messages(1, self._order_options, None)) as messages:
            start, *first = itertools.islice(messages, 2)
        if not first:
            problem = "RASR gave no segment. Check its corpus and its list of segments."
            raise DataError(problem, dataset=self.name)
        tag = first[0].header["name"] or "seq-0"
        arrays = self._arrays(first[0], tag, start, np.random.default_rng(0))
        spec = infer_spec(arrays, dataset=self.name, tag=tag, origin="source")
        for key, found in spec.items():
            if key in self.vocabularies:
                spec[key] = label_spec(self.vocabularies[key], np.int32)
            elif key in self._maps and found.dtype.kind == "i" and len(found.shape) == 1:
                highest = max(int(np.max(each)) for each in self._maps[key].values())
                spec[key] = Spec(found.dtype, found.shape, highest + 1)
            elif key == "classes" and found.dtype.kind in "iu" and start.header["output_dim"] > 0:
                spec[key] = Spec(found.dtype, found.shape, start.header["output_dim"])
            elif key in first[0].header["texts"] and key not in self._maps:
                spec[key] = Spec(np.uint8, (None,), labels=BYTE_LABELS)
        return spec

    def _arrays(
        self, segment: Message, tag: str, start: Message, rng: np.random.Generator
    ) -> dict[str, Array]:
        with blaming(dataset=self.name, tag=tag):
            arrays = self._from_numbers(segment, start.header["input_dim"])
            arrays |= self._from_texts(segment.header["texts"], len(arrays["data"]), rng)
        return arrays

    def _from_numbers(self, segment: Message, dim: int) -> dict[str, Array]:
        arrays = dict(segment.arrays)
        features = arrays.get("data", np.empty(0))
        if features.ndim != 2 or len(features) != dim:
            raise DataError(
                f"expected features of the shape ({dim}, frames), found {features.shape}."
            )
        arrays["data"] = np.ascontiguousarray(features.T, np.float32) / np.float32(self._stddev)
        frames = features.shape[1]
        labels = -(-frames // self._frames_per_label)
        if "classes" in arrays and (found := arrays["classes"].shape) != (labels,):
            raise DataError(
                f"expected {labels} targets for {frames} frames with reduce_target_factor="
                f"{self._frames_per_label}, found {found[0] if len(found) == 1 else found}.",
                key="classes",
            )
        return arrays

    def _from_texts(
        self, given: Mapping[str, str], frames: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        texts = {key: text.strip() for key, text in given.items()}
        for key in [*self._maps, *["orth"] * bool(self.vocabularies)]:
            if key not in texts:
                raise DataError(f"expected this text from RASR, found only {list(texts)}.", key=key)
        if self._clean and "orth" in texts:
            texts["orth"] = self._clean(texts["orth"])
        arrays = {
            key: np.array(vocabulary._sample(texts["orth"], rng), np.int32)
            for key, vocabulary in self.vocabularies.items()
        }
        for key, text in texts.items():
            if key not in self._maps:
                arrays[key] = np.frombuffer(text.encode(), np.uint8)
                if self._adds_zero:
                    arrays[f"{key}0"] = np.append(arrays[key], np.uint8(0))
            elif text in self._maps[key]:
                value = np.asarray(self._maps[key][text])
                arrays[key] = value if value.ndim else np.full(frames, value)
            else:
                raise DataError(f"expected {text!r:.100} in target_maps, which lacks it.", key=key)
        return arrays


def _program(given: Any, dataset: str) -> list[str]:
    words = as_paths(given, "sprintTrainerExecPath", dataset=dataset)
    program, *rest = (os.fspath(word) for word in words)
    return [absolute(program) if os.path.exists(absolute(program)) else program, *rest]


def _arguments(given: Any) -> list[str]:
    given = given() if callable(given) else given
    if not isinstance(given, str | list | tuple):
        raise ToolkitTypeError(f"Expected text or a list as sprintConfigStr, found {given!r}.")
    try:
        items = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ToolkitValueError(f"Cannot split sprintConfigStr {given!r}: {error}.") from None
    arguments = []
    for item in items:
        text = str(item() if callable(item) else item)
        arguments += shlex.split(os.environ.get(text[1:], "")) if text[:1] == "$" else [text]
    return arguments


def _segment_list(tags: list[str], stack: contextlib.ExitStack) -> str:
    file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="segments-"))  # noqa: SIM115
    file.write("".join(f"{tag}\n" for tag in tags).encode())
    file.flush()
    return file.name
