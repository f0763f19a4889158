"""Ollama's context window, which depends on the server's memory and settings.

Ollama drops the start of a longer prompt with no error, so the engine has to compact first.
"""

from delta_agents.models.client.reasoning import Json


def find_context_length(loaded_models: Json, model_name: str) -> int | None:
    """The window of `model_name` in a reply of `/api/ps`, or None if it is not listed there."""
    names = {model_name.lower(), f"{model_name.lower()}:latest"}
    for model in loaded_models["models"]:
        length = model.get("context_length")
        if model["name"].lower() in names and type(length) is int and length > 0:
            return length
    return None
