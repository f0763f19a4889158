"""What OpenAI's two wire formats share."""

from delta_agents.models.client.http import HttpModel
from delta_agents.models.client.reasoning import Json
from delta_agents.models.client.remote_model import add_reasoning_tokens, validate_usage
from delta_agents.models.client.tool_schemas.root_schema import flatten_root
from delta_agents.models.messages import ToolSpec, Usage
from delta_agents.models.providers.strict import build_strict_tool

# Where Mistral, DeepSeek and Moonshot report cache reads, beside the totals.
_CACHED_COUNTS = ("num_cached_tokens", "prompt_cache_hit_tokens", "cached_tokens")


class OpenAIModel(HttpModel):
    def _shape_tools(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        return tuple(build_strict_tool(tool) or flatten_root(tool) for tool in tools)

    def _get_cache_breakpoint(self) -> Json:
        """Return the fields that end the instructions, so that an agent's tasks share them."""
        if not self._uses_cache_breakpoints:
            return {}
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def _build_fixed_fields(self) -> Json:
        tier = {"service_tier": self._host.standard_tier} if self._host.standard_tier else {}
        fields = tier | self._settings
        fields.pop("parallel_tool_calls", None)
        return fields

    def _build_model_and_tools(self, tools: list[Json]) -> Json:
        fields: Json = {"model": self.name}
        if tools:
            fields["tools"] = tools
            # Hosts refuse this setting on a request without tools.
            if "parallel_tool_calls" in self._settings:
                fields["parallel_tool_calls"] = self._settings["parallel_tool_calls"]
        return fields

    def _build_function_spec(self, tool: ToolSpec) -> Json:
        (shaped,) = self._shape_tools((tool,))
        function: Json = {"name": shaped.name, "description": shaped.description}
        function["parameters"] = shaped.parameters
        if self._host.strict_tools:
            function["strict"] = build_strict_tool(tool) is not None
        return function


def read_usage(usage: Json | None, input_key: str, output_key: str) -> Usage | None:
    if not isinstance(usage, dict):
        return None
    details = usage.get(f"{input_key}_details") or {}
    counted = validate_usage(
        usage.get(input_key),
        usage.get(output_key),
        details.get("cached_tokens") or next(filter(None, map(usage.get, _CACHED_COUNTS)), 0),
        details.get("cache_write_tokens"),
    )
    if counted and type(total := usage.get("total_tokens")) is int:
        # Some hosts count reasoning only in the total.
        counted.output_tokens = max(counted.output_tokens, total - counted.input_tokens)
    output_details = usage.get(f"{output_key}_details")
    reasoning = output_details.get("reasoning_tokens") if isinstance(output_details, dict) else 0
    return add_reasoning_tokens(counted, reasoning)
