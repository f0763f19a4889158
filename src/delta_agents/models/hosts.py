"""How the hosts of models differ, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlsplit

type WireFormat = Literal["chat", "responses", "anthropic"]


@dataclass(frozen=True, slots=True)
class Host:
    """One host's profile. The defaults assume nothing, and describe an unknown host."""

    name: str
    wire: WireFormat = "chat"
    """The format that a model string selects."""
    url: str | None = None
    url_variable: str | None = None
    url_suffix: str = ""
    """Added to an address from `url_variable`, which by custom names only the server."""
    domains: tuple[str, ...] = ()
    """An address under one of these is the vendor's own. Self-hosted servers have none."""
    key_variables: tuple[str, ...] = ()
    catalog: str | None = None
    """The vendor's id in genai-prices."""
    fixed_prices: bool = False
    """Whether a model's name settles its price, whatever the deployment or route."""
    max_output_tokens: int = 4096
    chat_cap_field: str = "max_tokens"
    cap_needs_chat: bool = False
    """Whether the cap of any other wire format may leave out reasoning."""
    lists_context_length: bool = False
    """Whether Ollama's `/api/ps` gives the window of a loaded model."""
    strict_tools: bool = False
    counter: WireFormat | Literal["vllm", "llamacpp"] | None = None
    image_tokens: int | None = None
    """The most that one image, or the picture of one PDF page, can cost."""
    reads_pdfs: bool = False
    standard_tier: str | None = None
    """Asked for by name, since an account's default tier may be a dearer one."""
    chat_reasoning_fields: tuple[str, ...] = ("reasoning_content", "reasoning_details")
    chat_accepts_any_role_order: bool = False
    """Whether a user message may follow a user or tool message. Many chat templates refuse it."""
    rejects_invalid_calls: bool = False
    """Whether an invalid tool call is an error without usage, which costs the whole hold."""
    chat_cache_control_models: str | None = None
    """A pattern of the model names for which nothing is cached without `cache_control`."""
    foreign_turn: Mapping[str, Any] = field(default_factory=dict)
    """What the host demands on a turn with calls that came without its reasoning."""
    foreign_call: Mapping[str, Any] = field(default_factory=dict)


UNKNOWN_HOST = Host("compatible")

_OPENAI = Host(
    "openai",
    wire="responses",
    url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    domains=("api.openai.com",),
    key_variables=("OPENAI_API_KEY",),
    catalog="openai",
    fixed_prices=True,
    max_output_tokens=16_000,
    chat_cap_field="max_completion_tokens",
    strict_tools=True,
    counter="responses",
    image_tokens=5000,
    reads_pdfs=True,
    standard_tier="default",
    chat_accepts_any_role_order=True,
)

_ROWS = (
    _OPENAI,
    Host(
        "anthropic",
        wire="anthropic",
        url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        domains=("api.anthropic.com",),
        key_variables=("ANTHROPIC_API_KEY",),
        catalog="anthropic",
        fixed_prices=True,
        max_output_tokens=16_000,
        counter="anthropic",
        image_tokens=5000,
        reads_pdfs=True,
    ),
    replace(
        _OPENAI,
        name="azure",
        url=None,
        url_variable="AZURE_OPENAI_ENDPOINT",
        url_suffix="/openai/v1",
        domains=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        catalog="azure",
        fixed_prices=False,
        counter=None,
    ),
    Host(
        "google",
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        domains=("generativelanguage.googleapis.com",),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        catalog="google",
        fixed_prices=True,
        max_output_tokens=16_000,
        image_tokens=5000,
        chat_reasoning_fields=("extra_content",),
        chat_accepts_any_role_order=True,
        foreign_call={
            "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
        },
    ),
    Host(
        "openrouter",
        url="https://openrouter.ai/api/v1",
        domains=("openrouter.ai",),
        key_variables=("OPENROUTER_API_KEY",),
        catalog="openrouter",
        chat_reasoning_fields=("reasoning_details",),
        chat_cache_control_models="claude",
    ),
    Host(
        "deepseek",
        url="https://api.deepseek.com",
        domains=("api.deepseek.com",),
        key_variables=("DEEPSEEK_API_KEY",),
        catalog="deepseek",
        fixed_prices=True,
        chat_accepts_any_role_order=True,
        foreign_turn={"reasoning_content": ""},
    ),
    Host(
        "groq",
        url="https://api.groq.com/openai/v1",
        domains=("api.groq.com",),
        key_variables=("GROQ_API_KEY",),
        catalog="groq",
        rejects_invalid_calls=True,
        fixed_prices=True,
        chat_cap_field="max_completion_tokens",
        chat_reasoning_fields=(),
        chat_accepts_any_role_order=True,
    ),
    Host(
        "xai",
        url="https://api.x.ai/v1",
        domains=("api.x.ai",),
        key_variables=("XAI_API_KEY",),
        catalog="x-ai",
        fixed_prices=True,
        chat_accepts_any_role_order=True,
    ),
    Host(
        "alibaba",
        url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        url_variable="DASHSCOPE_BASE_URL",
        domains=(
            "dashscope.aliyuncs.com",
            "dashscope-intl.aliyuncs.com",
            "dashscope-us.aliyuncs.com",
            "maas.aliyuncs.com",
            "qwencloudapi.com",
            "qianwenaiapi.com",
        ),
        key_variables=("DASHSCOPE_API_KEY", "ALIBABA_API_KEY"),
        chat_cap_field="max_completion_tokens",
        cap_needs_chat=True,
    ),
    Host(
        "ollama",
        url="http://localhost:11434/v1",
        url_variable="OLLAMA_BASE_URL",
        url_suffix="/v1",
        key_variables=("OLLAMA_API_KEY",),
        lists_context_length=True,
        chat_reasoning_fields=("reasoning",),
        chat_accepts_any_role_order=True,
    ),
    Host(
        "vllm",
        url="http://localhost:8000/v1",
        url_variable="VLLM_BASE_URL",
        url_suffix="/v1",
        key_variables=("VLLM_API_KEY",),
        counter="vllm",
        chat_reasoning_fields=("reasoning", "reasoning_content"),
    ),
    Host(
        "llamacpp",
        url="http://localhost:8080/v1",
        url_variable="LLAMACPP_BASE_URL",
        url_suffix="/v1",
        key_variables=("LLAMA_API_KEY",),
        counter="llamacpp",
    ),
)

HOSTS = {host.name: host for host in _ROWS}


def find_host(hostname: str) -> Host | None:
    """Return the profile of the vendor that owns `hostname`, or None."""
    for host in _ROWS:
        if any(f".{hostname}".endswith(f".{domain}") for domain in host.domains):
            return host
    return None


def find_bridged_host(base_url: str | None, provider_name: str) -> Host:
    """Return the profile for a Pydantic AI model. It calls any compatible host `openai`."""
    named = HOSTS.get(provider_name) if provider_name != "openai" else None
    return find_host(urlsplit(base_url or "").hostname or "") or named or UNKNOWN_HOST


UNBOUNDED_MODELS = {
    r"grok(?!.*non-reasoning)": "its output cap leaves out its reasoning",
    r"-search|deep-research|:online|(^|/)(sonar|compound)": "it runs billed tools of its own",
    r"(^|/)openai/.*-pro($|[-:@])": "it reasons in pro mode, which no cap is known to bound",
}
"""Patterns of model names whose bill no cap bounds, on any host, each with the reason."""

UNBOUND_THINKING_MODELS = r"deepseek|kimi|glm|minimax|mimo|qwen"
"""Models on Anthropic's format that bind no thinking block, and may require every one back."""

CACHE_BREAKPOINT_MODELS = r"(^|/)gpt-(5\.([6-9]|\d\d)|[6-9])"
"""Models whose prompt cache matches only at a breakpoint, and charges for writes."""

IMAGE_TOKENS_BY_MODEL = {"gpt-4o-mini": 48_200}
"""Models that count an image far above their host's usual maximum."""
