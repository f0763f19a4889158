"""The model of an offline replay."""

from delta_agents.models.base import Model, ModelError, Pricing
from delta_agents.models.messages import Media, Reply, Request, ToolSpec


class OfflineModel(Model):
    """Has the prices and limits of `model`, needs no API key, and sends nothing."""

    def __init__(self, model: Model | None) -> None:
        self._model = model
        self.name = model.name if model else "offline"
        self.hidden_prompt_tokens = model.hidden_prompt_tokens if model else 0
        if model:
            self.max_output_tokens = model.max_output_tokens
            self.context_window = model.context_window

    async def request(self, request: Request) -> Reply:
        raise ModelError("an offline replay sends no request", fault="permanent", billed=False)

    def pricing(self) -> Pricing | None:
        return self._model.pricing() if self._model else None

    def preamble_tokens(self, instructions: str, tools: tuple[ToolSpec, ...]) -> int:
        if self._model:
            return self._model.preamble_tokens(instructions, tools)
        return super().preamble_tokens(instructions, tools)

    def media_tokens(self, media: Media) -> int:
        return self._model.media_tokens(media) if self._model else 0
