"""JAX: a trace of ours sees each primitive, and each jitted function as one.

The program gets the results of its compiled code. Only when they are bad is that code run once
more, an equation at a time, to see inside it. (`jax_debug_nans` would raise, at harmless NaNs too.)
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.extend import core, source_info_util

from toolkit.replay._nan._frames import Line, current_line, is_users, users_line
from toolkit.replay._nan._ledger import Ledger, Operation
from toolkit.replay._nan._numpy import NumpyArrays, is_float
from toolkit.replay._nan._origin import NanOrigin

_traces = core if hasattr(core, "set_current_trace") else jax.core  # They moved in JAX 0.8.
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "pjit", "closed_call", "remat2", "checkpoint", *_CUSTOM_CALLS)


@dataclass(frozen=True)
class _Location:
    line: Line
    scopes: tuple[str, ...] = ()  # Flax and Haiku open one for each module.
    transforms: tuple[str, ...] = ()
    library_function: str = ""  # Such as `softmax`, if this is inside it.

    def inside(self, source: Any) -> _Location:
        """Return the location of an equation in the function that is called here."""
        stack = source.name_stack.stack
        scopes = tuple(one.name for one in stack if type(one).__name__ == "Scope")
        transforms = tuple(one.name for one in stack if type(one).__name__ == "Transform")
        location = replace(
            self, scopes=self.scopes + scopes, transforms=self.transforms + transforms
        )
        # A library's function is traced once, so its equations have its first caller's line.
        if source.traceback is None or self.library_function:
            return location
        line = users_line((one.file_name, one.line_num) for one in source.traceback.frames)
        return replace(location, line=line) if line.file or line.inside else location

    def origin(self, primitive: str) -> NanOrigin:
        return NanOrigin(
            operation=self.library_function or primitive,
            direction="backward" if "transpose" in self.transforms else "forward",
            module=".".join(self.scopes) or None,
            file=self.line.file,
            line=self.line.number,
            remarks=self.line.remarks(),
        )


def _floats(values: Sequence[Any]) -> list[Any]:
    kinds = (jax.Array, np.ndarray, np.generic, float, complex)
    return [one for one in values if isinstance(one, kinds) and is_float(one)]


def _bind(primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    result = primitive.bind(*args, **params)
    return list(result) if primitive.multiple_results else [result]


class JaxWatcher(jax.core.Trace):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._arrays = NumpyArrays()
        self.ledger = Ledger(self._arrays)

    def start(self, undo: contextlib.ExitStack) -> None:
        self._arrays.note_weights(jax.Array)
        with _traces.take_current_trace() as self._parent:
            pass
        # These two take any trace but JAX's own for a `jit`, and refuse to run.
        set_mesh = getattr(jax, "set_mesh", None)
        for owner, name in ((set_mesh, "__init__"), (jax.sharding, "get_mesh")):
            if owner is not None and (function := getattr(owner, name, None)):
                undo.enter_context(mock.patch.object(owner, name, self._unseen(function)))
        undo.enter_context(_traces.set_current_trace(self))

    def _unseen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _traces.take_current_trace() as current:
                trace = self._parent if current is self else current
            with _traces.set_current_trace(trace):
                return function(*args, **kwargs)

        return call

    def origin(self) -> NanOrigin | None:
        cause = self.ledger.culprit()
        return cause.final_origin() if cause else None

    def __getattr__(self, name: str) -> Any:
        """Whatever else a version of JAX asks of a trace is passed on."""
        if name == "_parent":
            raise AttributeError(name)
        return getattr(self._parent, name)

    def stage_value(self, value: Any) -> Any:
        return self._parent.stage_value(value)

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any) -> Any:
        return self._parent.process_call(primitive, function, args, params)

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self._parent.process_shard_map(*args, **params)

    def process_custom_jvp_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
        """`rest` has the rules for the derivative, and last the arguments."""
        with _traces.set_current_trace(self):
            return function.call_wrapped(*rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        kept = list(args)
        with self.ledger.quietly():
            location = _Location(current_line()).inside(source_info_util.current())
            for index, is_donated in enumerate(params.get("donated_invars", ())):
                if is_donated:
                    kept[index] = self._copy(args[index])
        result = self._parent.process_primitive(primitive, args, params)
        with self.ledger.quietly():
            outputs = list(result) if primitive.multiple_results else [result]
            self._record(primitive, kept, params, outputs, location)
            self.ledger.note_scalars(_floats(outputs))
        return result

    def _copy(self, array: Any) -> Any:
        copy = array.copy()
        if _floats([array]):
            self._arrays.note_copy(array, copy)
            self.ledger.copy_causes(array, copy)
        return copy

    def _record(
        self,
        primitive: Any,
        args: list[Any],
        params: dict[str, Any],
        outputs: list[Any],
        location: _Location,
    ) -> None:
        is_pure = not any(one.effects for one in core.jaxprs_in_params(params))
        if any(map(self._arrays.bad_elements, _floats(outputs))):
            # If fusion made a difference, the real outputs keep no cause from this.
            again = self._step_through(primitive.name, args, params, location)
            pairs = list(zip(_floats(again or []), _floats(outputs), strict=again is not None))
            if again is not None and all(self.ledger.copy_causes(*pair) for pair in pairs):
                return
        indices = [index for index, one in enumerate(args) if _floats([one])]

        def rerun(values: list[Any]) -> list[Any]:
            mended = dict(enumerate(args)) | dict(zip(indices, values, strict=True))
            return _floats(_bind(primitive, list(mended.values()), params))

        is_repeatable = (
            is_pure and not any(params.get("donated_invars", ())) and "callback" not in params
        )
        self.ledger.record(
            Operation(
                origin=functools.partial(location.origin, params.get("name") or primitive.name),
                inputs=_floats(args),
                outputs=_floats(outputs),
                rerun=rerun if is_repeatable else None,
                is_backward="transpose" in location.transforms,
                is_for_gradient="jvp" in location.transforms,
            )
        )

    def _step_through(
        self, name: str, args: list[Any], params: dict[str, Any], location: _Location
    ) -> list[Any] | None:
        """Run the code inside a call, a branch or a loop. Return None for any other primitive."""
        if not all(map(_has_only_prints, core.jaxprs_in_params(params))):
            return None
        if name in _CALLS:
            return self._evaluate(params.get("jaxpr") or params["call_jaxpr"], args, location)
        if name == "cond":
            return self._evaluate(params["branches"][int(args[0])], args[1:], location)
        if name == "while":
            tests, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = args[end:]
            while self._evaluate(params["cond_jaxpr"], args[:tests] + carry, location)[0]:
                carry = self._evaluate(params["body_jaxpr"], args[tests:end] + carry, location)
            return carry
        return self._scan(args, params, location) if name == "scan" and params["length"] else None

    def _scan(self, args: list[Any], params: dict[str, Any], location: _Location) -> list[Any]:
        def seen(function: Callable[..., Any], *arrays: Any) -> Any:
            jaxpr = jax.make_jaxpr(function)(*arrays)
            return self._evaluate(jaxpr, list(arrays), in_scan)[0]

        in_scan = replace(location, library_function="scan")
        start, count = params["num_consts"], params["num_carry"]
        carry, steps = args[start : start + count], {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            rows = [seen(lambda x, i: x[i], one, np.int32(index)) for one in args[start + count :]]
            results = self._evaluate(params["jaxpr"], args[:start] + carry + rows, location)
            carry, steps[index] = results[:count], results[count:]
        columns = zip(*(steps[index] for index in sorted(steps)), strict=True)
        return carry + [seen(lambda *rows: jax.numpy.stack(rows), *one) for one in columns]

    def _evaluate(self, closed: Any, args: list[Any], location: _Location) -> list[Any]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", [])
        file = getattr(jaxpr.debug_info, "func_filename", None)
        if file and "/jax/" in file and not is_users(file) and not location.library_function:
            location = replace(location, library_function=jaxpr.debug_info.func_name.lstrip("_"))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, core.Literal) else values[variable]

        for equation in jaxpr.eqns:
            if equation.outvars:  # What has no result, such as a print, is not done twice.
                values.update(self._run(equation, list(map(read, equation.invars)), location))
        return list(map(read, jaxpr.outvars))

    def _run(self, equation: Any, args: list[Any], location: _Location) -> Any:
        primitive, params = equation.primitive, equation.params
        location = location.inside(equation.source_info)
        with equation.ctx.manager:
            outputs = self._step_through(primitive.name, args, params, location)
            if outputs is None:
                outputs = _bind(primitive, args, params)
                self._record(primitive, args, params, outputs, location)
        return zip(equation.outvars, outputs, strict=True)


def _has_only_prints(jaxpr: Any) -> bool:
    """Tell whether all the code's effects are in equations without a result."""
    return all(
        not (equation.effects and equation.outvars)
        or (
            bool(inner := list(core.jaxprs_in_params(equation.params)))
            and all(map(_has_only_prints, inner))
        )
        for equation in (jaxpr.eqns if jaxpr.effects else ())
    )
