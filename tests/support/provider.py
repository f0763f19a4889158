"""A model provider on loopback that keeps its own bill, and refuses what a real one would.

    with Provider([call("lookup", order="A1"), Turn(status=429), "Done"]) as provider:
        model = provider.create_model()  # or OpenAIChat("m", base_url=provider.url), in any process
        ...
        assert provider.billed <= 5000

The script is a list, or a function from `Seen` to an answer, called on the request's own thread.
An answer is text, a `call(...)`, a list of those, or a `Turn`. Leaving the block fails the test if
the script raised, or if a malformed request was refused and `refusals` was not cleared.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.provider_script import Answer, BadRequestError, Bill, ParsedRequest, Turn, count_tokens
from support.provider_wires import Chat, Messages, Responses, require_valid

from delta_agents import models
from delta_agents.models import ToolCall
from delta_agents.testing import call

__all__ = ["API_KEY", "WIRES", "Bill", "ParsedRequest", "Provider", "Turn", "call", "count_tokens"]

API_KEY = "sk-loopback-5ecret-0123456789"
WIRES = {"chat": "OpenAIChat", "responses": "OpenAIResponses", "anthropic": "Anthropic"}
TOKENS_PER_MESSAGE = 4
TOKENS_PER_MEDIA = 800

_ROUTES = {"/chat/completions": Chat(), "/responses": Responses(), "/messages": Messages()}
_COUNTERS = {"/responses/input_tokens": Responses(), "/messages/count_tokens": Messages()}
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def create_model_at(url, wire="chat", name="loopback", *, api_key=API_KEY, **options):
    """One of `WIRES`, or Pydantic AI's "bridge" (Chat), "bridge-responses", "bridge-anthropic"."""
    if wire == "bridge-anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(base_url=url.removesuffix("/v1"), api_key=api_key)
        return models.PydanticAI(AnthropicModel(name, provider=provider), **options)
    if wire in WIRES:
        return getattr(models, WIRES[wire])(name, base_url=url, api_key=api_key, **options)
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key=api_key)
    model_class = {"bridge": OpenAIChatModel, "bridge-responses": OpenAIResponsesModel}[wire]
    return models.PydanticAI(model_class(name, provider=provider), **options)


class Provider:
    loaded_models = None
    """What Ollama's `/api/ps` lists. With None there is no such route."""

    def __init__(
        self,
        script,
        *,
        hidden_prompt_tokens=0,
        context_window=None,
        api_key=None,
        binds_thinking=True,
    ):
        self.bill = Bill()
        self.requests = []
        """Every well-formed request for a reply, whatever the answer was."""
        self.refusals = []
        """Why each malformed request was refused."""
        self.counted = 0
        self.too_long = 0
        self.in_flight = self.max_in_flight = 0
        self.closing = threading.Event()
        self.api_key = api_key
        self._script = script if callable(script) else iter(script)
        self._hidden_prompt_tokens = hidden_prompt_tokens
        self._context_window = context_window
        self._reasoning_tokens = {}
        self._bindings = {}
        self._binds_thinking = binds_thinking
        self._cached_prefixes = set()
        self._script_errors = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, kind, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        if self._script_errors:
            raise self._script_errors[0]
        assert kind or not self.refusals, f"a real provider would refuse: {self.refusals}"

    @property
    def billed(self):
        return self.bill.tokens

    def create_model(self, wire="chat", name="loopback", **options):
        return create_model_at(self.url, wire, name, **options)

    def parse_request(self, wire, body, headers):
        seen = ParsedRequest(wire.name, body, headers)
        try:
            wire.parse_request(seen)
            self._check_request(seen)
        except (BadRequestError, LookupError, TypeError, ValueError, AttributeError) as error:
            self.refusals.append(repr(error))
            raise BadRequestError(repr(error)) from None
        seen.input_tokens = self._count_preamble_tokens(seen) + sum(
            map(self._count_message_tokens, seen.messages)
        )
        return seen

    def build_answer(self, wire, seen):
        """Run the script and bill the request."""
        if self._context_window and seen.input_tokens + (seen.cap or 0) > self._context_window:
            self.too_long += 1
            raise BadRequestError(wire.too_long)
        self.requests.append(seen)
        turn = self._take_next_turn(seen)
        if turn.status not in (200, 408, 504):
            return turn, None
        with self._lock:
            return turn, self._bill_request(turn, seen)

    def _check_request(self, seen):
        require_valid(seen.messages and seen.messages[0].role == "user", "a user must speak first")
        require_valid(seen.messages[-1].role != "assistant", "the assistant must not speak last")
        require_valid(seen.cap is None or seen.cap > 0, "the cap must be positive")
        calls = [each for message in seen.messages for each in message.calls]
        for name in [*seen.tools, *(each.name for each in calls)]:
            require_valid(_TOOL_NAME.fullmatch(name), f"bad tool name {name!r}")
        for each in calls:
            require_valid(0 < len(each.id.strip()) <= 40, f"blank or long call id {each.id!r}")
            require_valid(
                isinstance(json.loads(each.arguments), dict), "arguments must be an object"
            )
        require_valid(len({each.id for each in calls}) == len(calls), "a call id is repeated")
        unanswered = set()
        for message in seen.messages:
            if message.role == "tool":
                require_valid(message.call.id in unanswered, "a tool message has no call")
                unanswered.remove(message.call.id)
                continue
            require_valid(not unanswered, f"calls {unanswered} are unanswered")
            require_valid(
                message.text or message.calls or message.media, f"empty {message.role} message"
            )
            if thought := message.echo:
                require_valid(
                    self._count_reasoning_tokens(thought),
                    "a reasoning block was changed or is foreign",
                )
            unanswered = {each.id for each in message.calls}
        require_valid(not unanswered, f"calls {unanswered} are unanswered")
        if self._binds_thinking and (seen.wire == "anthropic" or "claude" in seen.body["model"]):
            self._check_bindings(seen)

    def _check_bindings(self, seen):
        """Blocks may be missing from the start, but nothing else before a block may differ."""
        for message, (prefix, previous_seal) in zip(
            seen.messages, _list_prefixes(seen), strict=False
        ):
            if message.echo and message.echo["seal"]:
                expected_prefix, expected_seal = self._bindings[message.echo["seal"]]
                is_bound = prefix == expected_prefix and previous_seal in (None, expected_seal)
                require_valid(is_bound, "The block is bound to a different conversation.")

    def _count_reasoning_tokens(self, echo):
        """The tokens of the reasoning that was echoed. Chat hosts take its text or its seal."""
        for seal, (text, tokens) in list(self._reasoning_tokens.items()):
            if echo["seal"] in (seal, None) and echo["text"] in (text, None):
                return tokens
        return 0

    def _count_preamble_tokens(self, seen):
        listed = [json.dumps([name, seen.descriptions[name], s]) for name, s in seen.tools.items()]
        return self._hidden_prompt_tokens + count_tokens(seen.instructions + "".join(listed))

    def _count_message_tokens(self, message):
        thought = self._count_reasoning_tokens(message.echo) if message.echo else 0
        media = TOKENS_PER_MEDIA * len(message.media)
        return TOKENS_PER_MESSAGE + _count_written_tokens(message) + thought + media

    def _take_next_turn(self, seen):
        try:
            given = self._script(seen) if callable(self._script) else next(self._script, None)
        except Exception as error:
            self._script_errors.append(error)
            given = None
        if given is None:
            return Turn(status=400, error="nobody scripted a reply to this request")
        if isinstance(given, Turn):
            return given
        parts = given if isinstance(given, list) else [given]
        text = "".join(part for part in parts if isinstance(part, str))
        return Turn(text, [part for part in parts if isinstance(part, ToolCall)])

    def _bill_request(self, turn, seen):
        number = self.bill.requests
        expected = (
            max(1, _count_written_tokens(turn))
            if turn.output_tokens is None
            else turn.output_tokens
        )
        output, text = expected + turn.reasoning_tokens, turn.text
        stop = "refusal" if turn.refusal else "end"
        if seen.cap is not None and output > seen.cap and turn.honours_cap:
            output, text, stop = seen.cap, text[: len(text) * seen.cap // output], "cut"
        thinking, thought = min(turn.reasoning_tokens, output), None
        if thinking:
            thought = {"text": f"Thought {number} — é\n" + "hm " * min(thinking // 2, 20)}
            thought["seal"] = f"seal+{self._server.server_port}/{number}=="
            self._reasoning_tokens[thought["seal"]] = (thought["text"], thinking)
            self._bindings[thought["seal"]] = _list_prefixes(seen)[-1]
        usage = Bill(seen.input_tokens, output, *self._use_cache(seen), requests=1)
        for name, amount in vars(usage).items():
            setattr(self.bill, name, getattr(self.bill, name) + amount)
        calls = [
            each if each.id or turn.raw_ids else replace(each, id=f"call_{number}_{index}")
            for index, each in enumerate(turn.calls)
        ]
        return Answer(text, calls, stop, thought, thinking, usage if turn.usage else None)

    def _use_cache(self, seen):
        """Tokens read from and written to the prompt cache, for a request that asks for it."""
        if seen.wire != "anthropic" or "cache_control" not in json.dumps(seen.body):
            return 0, 0
        prefix, size, read = (
            hash((seen.instructions, *seen.tools)),
            self._count_preamble_tokens(seen),
            0,
        )
        for message in seen.messages:
            prefix, size = hash((prefix, repr(message))), size + self._count_message_tokens(message)
            read = size if prefix in self._cached_prefixes else read
        self._cached_prefixes.add(prefix)
        return read, size - read


def _list_prefixes(seen):
    """Before each message, and after the last: a hash of the content, and the latest seal."""
    prefix, seal = hash((seen.instructions, json.dumps(seen.body.get("tools")))), None
    prefixes = [(prefix, seal)]
    for message in seen.messages:
        prefix = hash((prefix, repr(replace(message, echo=None)), *message.media))
        seal = message.echo["seal"] if message.echo else seal
        prefixes.append((prefix, seal))
    return prefixes


def _count_written_tokens(message):
    return count_tokens(message.text + "".join(c.name + c.arguments for c in message.calls))


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        # Clients hang up: they are cancelled, time out or are killed.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        loaded_models = self.server.provider.loaded_models
        if self.path == "/api/ps" and loaded_models is not None:
            self.send_body({"models": loaded_models})
        else:
            self.send_failure(404, "no such route")

    def do_POST(self):
        provider = self.server.provider
        size = int(self.headers["content-length"])
        content = self.rfile.read(size)
        if len(content) < size or provider.closing.is_set():
            raise ConnectionResetError
        body = json.loads(content)
        headers = {name.lower(): value for name, value in self.headers.items()}
        path = self.path.partition("?")[0].split("/v1", 1)[-1]
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        try:
            if provider.api_key and key != provider.api_key:
                self.send_failure(401, f"Incorrect API key provided: {key}")
            elif wire := _COUNTERS.get(path):
                provider.counted += 1
                self.send_body(
                    {"input_tokens": provider.parse_request(wire, body, headers).input_tokens}
                )
            elif self.path == "/tokenize":
                provider.counted += 1
                self.send_body(
                    {"tokens": [1] * provider.parse_request(Chat(), body, headers).input_tokens}
                )
            elif wire := _ROUTES.get(path):
                self.send_completion(provider, wire, provider.parse_request(wire, body, headers))
            else:
                self.send_failure(404, "no such route")
        except BadRequestError as refusal:
            self.send_failure(400, str(refusal))

    def send_completion(self, provider, wire, seen):
        turn, answer = provider.build_answer(wire, seen)
        self.delay_response(provider, turn)
        streaming = seen.body.get("stream")
        if turn.drop:
            self.close_connection = True
        elif turn.endless:
            self.start_response(turn.status, streaming, {"transfer-encoding": "chunked"})
            while not provider.closing.is_set():
                self.send_chunk(turn.endless)
        elif turn.status != 200:
            waiting = {} if turn.retry_after is None else {"retry-after": turn.retry_after}
            self.send_failure(turn.status, turn.error, waiting)
        elif turn.raw is not None:
            self.start_response(200, streaming, {"content-length": len(turn.raw)})
            self.wfile.write(turn.raw)
        elif streaming:
            self.send_events(list(wire.iter_events(answer, seen)), turn.broken)
        else:
            self.send_body(wire.build_reply(answer), broken=turn.broken)

    def delay_response(self, provider, turn):
        with provider._lock:
            provider.in_flight += 1
            provider.max_in_flight = max(provider.max_in_flight, provider.in_flight)
        provider.closing.wait(turn.delay)
        while turn.wait and not turn.wait.wait(0.05) and not provider.closing.is_set():
            pass
        with provider._lock:
            provider.in_flight -= 1

    def start_response(self, status, streaming, headers):
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if streaming else "application/json")
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_body(self, body, status=200, headers=None, broken=False):
        content = json.dumps(body).encode()
        self.start_response(status, False, {"content-length": len(content), **(headers or {})})
        self.wfile.write(content[: len(content) // 2] if broken else content)
        self.close_connection |= broken

    def send_failure(self, status, message, headers=None):
        error = message if isinstance(message, dict) else {"message": message}
        self.send_body({"type": "error", "error": error}, status, headers)

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def send_events(self, events, broken):
        self.start_response(200, True, {"transfer-encoding": "chunked"})
        for event in events[: len(events) // 2] if broken else events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.send_chunk(f"{name}data: {data}\n\n".encode())
        self.close_connection |= broken
        if not broken:
            self.send_chunk(b"")
