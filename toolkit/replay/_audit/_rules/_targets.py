"""A prediction cannot see its target, and has the right one.

Where the targets are a model's own input tokens, the gradient of one prediction shows which of
those it depends on.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from toolkit.replay._audit._events import Call, Check, Op, Rule
from toolkit.replay._audit._values import Where, padding_of, tensors, torch

_MOST_LOSSES = 8
_LEAST_TIMES = 2
_LEAST_TOKENS = 8
_SHIFTS = (0, 1, 2)
_NOISE = 1e-5


class _Match(NamedTuple):
    """Target `(row, n)` is input token `(row, n + shift)`. All are laid out as (rows, time).

    Attributes:
        places: Each target's number among the flat predictions.
        is_transposed: The model has time first.
    """

    ids: Any
    embedded: Any
    is_transposed: bool
    targets: Any
    places: Any
    is_valid: Any
    shift: int


class TargetsRule(Rule):
    checks = {  # noqa: RUF012
        "future": Check("A prediction cannot see its target", "no targets are the input's tokens"),
        "shift": Check("Targets are the next tokens", "no targets are the input's tokens"),
        "end": Check("The end token is a target", "no end token was found"),
        "padded": Check("Padding is no target", "no padded input has a target for each step"),
    }

    def begin(self) -> None:
        self._embeddings: list[tuple[Any, Any]] = []
        self._layers: list[tuple[Any, Any]] = []
        self._inputs: list[Any] = []
        self._end_tokens: Sequence[int] | None = None
        self._verdicts: list[tuple[str, Where | None, str | None]] = []
        self._has_sampled, self._losses, self._times = False, 0, Counter[object]()
        self._last_tokens, self._targets = Counter[int](), Counter[int]()
        self._end: Where | None = None

    def layer(self, module: Any, output: Any) -> None:
        if self._losses < _MOST_LOSSES and len(self._layers) < 1024:
            self._layers += [(module, one) for one in tensors(output)[:1] if one.requires_grad]

    def call(self, call: Call) -> None:
        if call.has_grad and call.input is not None:
            self._inputs = [*self._inputs[-3:], call.input]

    def batch(self, *_: Any) -> None:
        if len(self._layers) >= 1024:  # An evaluation has left gradients on.
            self._layers.clear()

    def op(self, op: Op) -> None:
        if self._losses >= _MOST_LOSSES or not torch.is_grad_enabled():
            return
        if op.name == "embedding" and op.args[0].ndim == 2 and not op.args[0].is_floating_point():
            self._embeddings = [*self._embeddings[-7:], (op.args[0], op.result)]
        elif op.name in ("randn_like", "randn", "normal", "normal_"):
            self._has_sampled = True
        elif op.is_loss and op.result.requires_grad:
            self._check_padding(op)
            has_classes = not op.get(1, "target").is_floating_point()
            if op.name in ("cross_entropy", "nll_loss") and has_classes:
                self._check_tokens(op)

    def after_backward(self, losses: Sequence[Any]) -> None:
        """A second head may look two tokens ahead, and an autoencoder's encoder sees them all."""
        for check in ("future", "shift"):
            own = [(where, words) for name, where, words in self._verdicts if name == check]
            if any(words for _, words in own):
                self.doubt(check, "one loss had it otherwise, which may be meant")
            if any(words is None for _, words in own):
                self.hold(check)
            elif own and not (check == "future" and self._has_sampled):
                self._confirm(check, *own[0])
        self._losses += 1
        self._verdicts, self._embeddings, self._layers, self._inputs = [], [], [], []
        self._has_sampled = False

    def _confirm(self, check: str, where: Where | None, words: str | None) -> None:
        self._times[check, where] += 1
        self.doubt(check, "one batch has failed, and no second could confirm it")
        if words and self._times[check, where] >= _LEAST_TIMES:
            self.fail(check, where, words)

    def _check_tokens(self, op: Op) -> None:
        given = op.get(0, "input")
        predictions = given.movedim(1, -1).reshape(-1, given.shape[1])
        for match in self._matches(op):
            # A target in the middle, with tokens before it and after it.
            counts = match.is_valid.sum(1)
            row = int(counts.argmax())
            steps = match.is_valid[row].nonzero()[:, 0].tolist()
            step = steps[len(steps) // 2]
            prediction, own = predictions[match.places[row, step]], step + match.shift
            seen = _tokens_behind(prediction, match, row)
            if seen is None and len(self._embeddings) and not match.embedded.requires_grad:
                # Frozen embeddings have no gradient. A causal model's last token is its step's.
                seen = [*range(step + 1)] if match.shift else None
            elif seen is not None and match.shift:
                if own == seen[-1]:
                    self.doubt("future", "it is the last token that the prediction reads")
                leaks = own in seen and seen[-1] > own
                words = self._leak(prediction, match, row, own) if leaks else None
                self._verdicts.append(("future", op.where, words))
            if seen and len(seen) > 1:
                self._judge_shift(op, match, own, seen)

    def _judge_shift(self, op: Op, match: _Match, own: int, seen: list[int]) -> None:
        words = None
        is_sparse = match.is_valid[:, 1:].ne(match.is_valid[:, :-1]).sum() > 2 * len(match.ids)
        if own == seen[-1]:
            words = "Each target is the very token that its prediction has just read, so the model "
            words += "learns to copy. Shift the targets by one: inputs[:, :-1] and tokens[:, 1:]."
        elif own > seen[-1] + 1:
            words = (
                f"Each target lies {own - seen[-1]} tokens past the last that its prediction has "
                "read. They are shifted twice: Hugging Face models shift `labels` themselves."
            )
        elif own in seen and match.shift == 0 and is_sparse:
            words = "The tokens that are to be predicted are still in the input. Mask them there."
        elif own < seen[-1]:
            return
        self._verdicts.append(("shift", op.where, words))
        if words is None:
            self._count_ends(op, match)

    def _matches(self, op: Op) -> Iterator[_Match]:
        target = op.get(1, "target")
        ignored = op.kwargs.get("ignore_index", -100)
        for ids, embedded in self._embeddings:
            for is_transposed in (False, True):
                grid = ids.T if is_transposed else ids
                rows, time = grid.shape
                for places in _layouts(target, rows, range(time - _SHIFTS[-1], time + 1)):
                    targets = target.reshape(-1)[places]
                    is_valid, shifts = targets != ignored, []
                    if padding := padding_of(grid):
                        is_valid &= targets != padding.fill
                    for shift in _SHIFTS:
                        count = min(time - shift, targets.shape[1])
                        own = is_valid[:, :count]
                        wanted, found = targets[:, :count][own], grid[:, shift : shift + count][own]
                        is_varied = len(wanted) >= _LEAST_TOKENS and len(wanted.unique()) > 2
                        shifts += [shift] * bool(is_varied and (wanted == found).all())
                    if len(shifts) == 1:
                        yield _Match(
                            grid, embedded, is_transposed, targets, places, is_valid, *shifts
                        )

    def _leak(self, prediction: Any, match: _Match, row: int, own: int) -> str:
        """Name the first layer whose output before the target depends on it."""
        culprit = ""
        for module, output in self._layers[:64]:
            for grid in (output, output.transpose(0, 1)) if output.ndim == 3 else ():
                if not culprit and grid.shape[:2] == match.ids.shape:
                    seen = _tokens_behind(grid[row, own - 1], match, row)
                    culprit = f", first in {self.program.name(module)}" * (own in (seen or ()))
        return (
            f"The prediction of token {own} depends on that token and on later ones{culprit}, so "
            "the model can read its answer. Give the attention a causal mask, or make the layer "
            "look only back."
        )

    def _count_ends(self, op: Op, match: _Match) -> None:
        """Note each row's last token that is no padding, and all targets."""
        self._end, stack = op.where, self.program.stack
        self._targets.update(
            match.targets[match.targets != op.kwargs.get("ignore_index", -100)].tolist()
        )
        call = self.program.call_in_progress or next(reversed(self.program.calls), None)
        mask = call and call.kwargs.get("attention_mask")
        config = getattr(stack[0] if stack else call and call.module, "config", None)
        ends = getattr(config, "eos_token_id", None)
        self._end_tokens = [ends] if isinstance(ends, int) else ends
        if mask is not None and mask.shape == match.ids.shape:
            lengths = [int(row.nonzero().max()) + 1 for row in mask]
        else:
            lengths = padding.lengths if (padding := padding_of(match.ids)) else []
        self._last_tokens.update(int(match.ids[row, n - 1]) for row, n in enumerate(lengths))

    def finish(self) -> None:
        rows = self._last_tokens.total()
        for token, count in self._last_tokens.most_common(1):
            # A template may put a line break after its end token, and leave that out.
            if count >= max(4, 0.75 * rows) and (token in (self._end_tokens or [token])):
                self.hold("end")
                if not self._targets[token]:
                    words = (
                        f"{count} of {rows} rows end on token {token}, but it is never a target, "
                        "so the model will not learn to stop. If it is also the padding, mask the "
                        "labels by attention_mask, not by value."
                    )
                    self.fail("end", self._end, words)

    def _check_padding(self, op: Op) -> None:
        given, target = op.get(0, "input"), op.get(1, "target")
        current = self.program.call_in_progress
        inputs = [*(ids for ids, _ in self._embeddings), *self._inputs, current and current.input]
        for data in (one for one in inputs if one is not None):
            if (padding := padding_of(data)) is None or not given.requires_grad:
                continue
            rows, time = data.shape[:2]
            has_classes = given.ndim > target.ndim
            steps = target if has_classes or target.ndim <= 2 else target[..., 0]
            for places in _layouts(steps, rows, (time - 1, time)):
                lengths = torch.tensor(padding.lengths, device=places.device)
                numbers = torch.arange(places.shape[1], device=places.device)
                padded = places[numbers > lengths[:, None]]
                if len(padded) > 1 and len(steps.reshape(-1)[padded].unique()) == 1:
                    self._watch(given, padded, steps.numel(), op.where, has_classes=has_classes)
                    return

    def _watch(
        self, given: Any, padded: Any, count: int, where: Where | None, *, has_classes: bool
    ) -> None:
        """The program may mask the loss itself, which only the gradient shows."""

        def on_gradient(gradient: Any) -> None:
            if self.program.is_in_backward:
                by_step = (gradient.movedim(1, -1) if has_classes else gradient).reshape(count, -1)
                if not by_step[padded].any():
                    self.hold("padded")
                    return
                words = f"{len(padded)} of this loss's {count} targets are padding, and count like "
                words += "the others. Pass ignore_index, or mask the loss."
                self._confirm("padded", where, words)

        given.register_hook(on_gradient)


def _layouts(target: Any, rows: int, times: Sequence[int]) -> Iterator[Any]:
    """Yield each way to lay out the flat targets' numbers as (rows, time)."""
    time, rest = divmod(target.numel(), rows)
    if rest or time not in times or time < 2 or target.ndim > 2:
        return
    numbers = torch.arange(target.numel(), device=target.device)
    if target.ndim == 1 or target.shape[0] == rows:
        yield numbers.view(rows, time)
    if target.ndim == 1 or target.shape[0] == time:
        yield numbers.view(time, rows).T


def _tokens_behind(values: Any, match: _Match, row: int) -> list[int] | None:
    """Return the steps of the row that `values` depend on; None if unknown, or if others' too."""
    with contextlib.suppress(RuntimeError):  # As under `checkpoint` with `use_reentrant`.
        weights = torch.arange(len(values), device=values.device).mul(2.4).sin().to(values.dtype)
        (gradient,) = torch.autograd.grad(values @ weights, match.embedded, retain_graph=True)
        sizes = gradient.float().abs().sum(-1)
        is_seen = (sizes.T if match.is_transposed else sizes) > _NOISE * sizes.max()
        steps: list[int] = is_seen[row].nonzero()[:, 0].tolist()
        return steps if 0 < len(steps) == is_seen.sum() else None
    return None
