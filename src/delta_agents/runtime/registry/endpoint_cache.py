"""An engine's in-memory cache of the state of its models' endpoints."""

import asyncio
from collections.abc import Iterable, Sequence

from delta_agents.models.base import Model
from delta_agents.text import compute_digest


class EndpointCache:
    """Requests to an endpoint that is not `restricted` need no lock, query or write."""

    def __init__(self, fallback_lists: Iterable[Sequence[Model]]) -> None:
        self.restricted: set[str] = set()
        self.answered: set[str] = set()
        self.changed = asyncio.Event()
        """Set when a queue may be able to advance."""
        self.change_count = 0
        self._fallback_lists = list(fallback_lists)
        self._ids: dict[Model, str] = {}

    def get_id(self, model: Model) -> str:
        """Computed on first use, since an API key may be set after the engine is built."""
        if model not in self._ids:
            endpoint = model.endpoint_id
            # A fallback model with the same endpoint id as an earlier model must not share its
            # breaker.
            duplicate_count = max(
                (
                    sum(
                        other_model.endpoint_id == endpoint
                        for other_model in models[: models.index(model)]
                    )
                    for models in self._fallback_lists
                    if model in models
                ),
                default=0,
            )
            self._ids[model] = compute_digest(endpoint, duplicate_count)
        return self._ids[model]

    def record_change(self, endpoint: str, is_restricted: bool) -> None:
        """Apply the result of a commit of this engine."""
        if is_restricted:
            self.restricted.add(endpoint)
        else:
            self.restricted.discard(endpoint)
        self.change_count += 1
        self.changed.set()
