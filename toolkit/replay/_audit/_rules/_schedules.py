"""A schedule is stepped, and an optimizer keeps its state."""

import ast
import linecache
from typing import Any

from toolkit.replay._audit._events import Check, Rule
from toolkit.replay._audit._values import Where, digest, own_sources
from toolkit.runs._api import inner, kind_of, weights_of

_LEAST_TIMES = 2


class SchedulesRule(Rule):
    checks = {  # noqa: RUF012
        "stepped": Check("Schedules are stepped", "there is none of PyTorch's"),
        "kept": Check("An optimizer keeps its state", "there were too few epochs"),
    }

    def begin(self) -> None:
        self._lines: set[Where | None] = set()
        self._stepped: set[int] = set()
        # The schedules that were in use when another was stepped. None until one is.
        self._passed_over: list[Any] | None = None
        self._known: set[Any] = set()
        self._last: dict[tuple[int, ...], tuple[Any, bytes]] = {}
        self._times = 0

    def stepped(self, thing: Any, where: Where | None) -> None:
        # Its constructor takes the first step.
        if kind_of(thing) != "schedule" or where != self.program.made_at.get(id(thing), where):
            self._stepped.add(id(thing))
            self._lines.add(where)
            if kind_of(thing) == "schedule":
                self._passed_over = self._in_use()

    def _in_use(self) -> list[Any]:
        schedules = self.program.observer.living("schedule")
        return [one for one in schedules if inner(one.optimizer) in self.program.optimizers]

    def before_update(self, optimizer: Any) -> None:
        weights, is_new = weights_of(optimizer), optimizer not in self._known
        self._known.add(optimizer)
        earlier, left_as = self._last.get(tuple(map(id, weights)), (None, b""))
        if not is_new or earlier is None or optimizer.state:
            return
        where = self.program.made_at.get(id(optimizer))
        has_state = any(v is not None for state in earlier.state.values() for v in state.values())
        # Weights that were set in between begin a new training, as in federated learning.
        is_same_line = where == self.program.made_at.get(id(earlier))
        if has_state and is_same_line and left_as == digest(*weights):
            self._times += 1
            self.doubt("kept", "it was made anew, but only once")
            if self._times >= _LEAST_TIMES:
                words = f"This {type(optimizer).__name__} is made anew while the same weights "
                words += "train on, so it loses its momentum. Make it only once."
                self.fail("kept", where, words)

    def after_update(self, optimizer: Any) -> None:
        weights = weights_of(optimizer)
        self._last[tuple(map(id, weights))] = optimizer, digest(*weights)

    def finish(self) -> None:
        program = self.program
        if program.optimizers and (len(program.trained_epochs) > _LEAST_TIMES or program.has_ended):
            self.hold("kept")
        for schedule in self._in_use():
            # The line that stepped the last fold's schedule has yet to come round for this one.
            is_newer = self._passed_over is not None and schedule not in self._passed_over
            if id(schedule) in self._stepped or getattr(schedule, "last_epoch", 0) > 0:
                self.hold("stepped")
            elif (
                program.has_trainer
                or (is_newer and not program.has_ended)
                or self._may_step_later()
            ):
                self.outcome.untested["stepped"] = "one has not been so far, but may be later"
            else:
                words = f"This {type(schedule).__name__} is never stepped, so the learning rate "
                words += f"stays at {float(schedule.optimizer.param_groups[0]['lr']):g}. Call its "
                words += "step() after each update or epoch, whichever it counts."
                self.fail("stepped", program.made_at.get(id(schedule)), words)

    def _may_step_later(self) -> bool:
        """Tell whether the user's code has a `.step` that has not been seen at other work."""
        for file, source in own_sources().items():
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Attribute) and node.attr == "step":
                    lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                    is_known = any(Where(file, line) in self._lines for line in lines)
                    if not is_known or linecache.getline(file, node.lineno).count(".step") > 1:
                        return True
        return False
