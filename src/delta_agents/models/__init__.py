"""The model interface, prices, and one adapter per wire format. SDKs are imported lazily."""

from delta_agents.models.base import Model, ModelError, Pricing
from delta_agents.models.catalog import listed_price
from delta_agents.models.messages import Media, Message, Reply, Request, ToolCall, ToolSpec, Usage
from delta_agents.models.price import Price
from delta_agents.models.providers.bridge import PydanticAI
from delta_agents.models.resolve import resolve_model
lazy from delta_agents.models.providers.anthropic import Anthropic
lazy from delta_agents.models.providers.openai_chat import OpenAIChat
lazy from delta_agents.models.providers.openai_responses import OpenAIResponses

__all__ = [
    "Anthropic",
    "Media",
    "Message",
    "Model",
    "ModelError",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Pricing",
    "PydanticAI",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "listed_price",
    "resolve_model",
]
