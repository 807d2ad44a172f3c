"""Running a config's root to its end."""

import collections
import functools
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params import Params


def run_target(tree: Params) -> None:
    """Build the tree, and do whatever work its target has only handed back."""
    result: Any = tree.Instantiate()
    futures = sys.modules.get("concurrent.futures")
    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        import asyncio

        asyncio.run(_awaited(result))
    elif inspect.isgenerator(result) or isinstance(result, map | filter):
        collections.deque(result, maxlen=0)
    elif futures and isinstance(result, futures.Future):
        result.result()
    elif isinstance(result, functools.partial) and result.func is tree.cls:
        raise ToolkitValueError(
            "The config's root is a params.partial, so nothing was called. Make it params.of."
        )


async def _awaited(work: Awaitable[object] | AsyncIterator[object]) -> None:
    if isinstance(work, AsyncIterator):
        async for _ in work:
            pass
    else:
        await work
