"""A node's state for `pickle`."""

from typing import Any

from toolkit.params._tree._node import CALLS, Node
from toolkit.params._tree._placeholder import Placeholder
from toolkit.params._tree._spelling import Writer
from toolkit.params._values._deferred import UNSAVED
from toolkit.params._values._origins import as_history, assignments_in


def state_of(node: Node) -> tuple[Any, ...]:
    values = dict(node.values)
    history = {
        name: [(value, where, is_default) for value, where, is_default in assignments_in(latest)]
        for name, latest in node.history.items()
    }
    for name, assignments in history.items() if node.kind in CALLS else ():
        # A target's default may be a lambda, or a sentinel whose copy would mean something else.
        default, where, is_default = assignments[0]
        writer = Writer()
        if is_default and writer.spell(default) and "" in writer.unsaved:
            assignments[0] = (Placeholder(UNSAVED, writer.unsaved[""]), where, True)
            if len(assignments) == 1:
                values[name] = assignments[0][0]
    return node.kind, node.frozen, values, history, node.help


def restore(tree: Any, state: tuple[Any, ...]) -> None:
    node = Node(tree, state[0])
    _, node.frozen, values, history, node.help = state
    node.history = {name: as_history(assignments) for name, assignments in history.items()}
    for name, value in values.items():
        node.store(name, value)
