"""A batch as the arguments of a Hugging Face causal language model."""

from typing import Any

import numpy as np

from toolkit._extras import require
from toolkit.datasets._base._spec import Array
from toolkit.datasets._loading._batches._spans import Spans
from toolkit.datasets._loading._batches._tensors import send

_IGNORED = -100


def model_inputs(
    tokens: Any, labels: Any, mask: Any, spans: Spans, *, is_packed: bool
) -> dict[str, Any]:
    """`mask` is the dataset's own, if any: 0 where a tokenizer has padded the sequence."""
    torch = require("torch", purpose="Batch.to_transformers")

    def beside_tokens(array: Array) -> Any:
        return send(torch.from_numpy(array), tokens.device)

    is_data, positions = spans.segments() > 0, spans.positions()
    if mask is not None:
        labels = labels.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), _IGNORED)
    inputs = {
        # A pad value such as -100 is no row of an embedding.
        "input_ids": tokens.masked_fill(beside_tokens(~is_data) & (tokens < 0), 0),
        # Nothing of its own sequence comes before a first token, so it cannot be predicted.
        "labels": labels.masked_fill(beside_tokens(positions == 0), _IGNORED),
    }
    if not is_packed:
        attended = beside_tokens(is_data.astype(np.int64))
        inputs["attention_mask"] = attended if mask is None else attended * (mask != 0)
        if spans.left:
            inputs["position_ids"] = beside_tokens(positions)
        return inputs
    # A row's padding counts as one more sequence, so that every frame belongs to one.
    sizes = [size for size in spans.stretches()[0] if size]
    bounds, longest = beside_tokens(np.cumsum([0, *sizes], dtype=np.int32)), max(sizes)
    return {
        **inputs,
        "position_ids": beside_tokens(spans.positions(count_padding=True)),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, transformers lets a row's sequences attend to each other.
        "use_cache": False,
    }
