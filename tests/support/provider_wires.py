"""The three wire formats from the server's side, written apart from the adapters."""

import base64
import json
import re

from support.provider_script import BadRequestError

from delta_agents.models import Media, Message, ToolCall

# fmt: off
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "default", "patternProperties", "prefixItems",
               "propertyNames", "uniqueItems", "discriminator", "contains"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
# fmt: on
_STREAMED_KEYS = {"arguments", "content", "summary"}


def require_valid(condition, message):
    if not condition:
        raise BadRequestError(message)


def check_strict(schema):
    require_valid(not _NOT_STRICT & set(schema), f"strict schema uses {_NOT_STRICT & set(schema)}")
    require_valid("$ref" not in schema or len(schema) == 1, "strict schema has siblings of $ref")
    require_valid({"type", "anyOf", "$ref"} & set(schema), "strict schema has no type")
    require_valid(schema.get("format", "date") in _FORMATS, "strict schema has an unknown format")
    require_valid(
        not re.search(r"\(\?<?[=!]", schema.get("pattern", "")), "strict pattern looks around"
    )
    properties = schema.get("properties", {})
    if schema.get("type") == "object":
        require_valid(schema.get("additionalProperties") is False, "strict object is left open")
        require_valid(
            set(schema.get("required", ())) == set(properties), "strict property is optional"
        )
    items = [schema.get("items", {})] if schema.get("type") == "array" else []
    defined = schema.get("$defs", {}).values()
    for child in [*properties.values(), *defined, *schema.get("anyOf", ()), *items]:
        check_strict(child)


def add_tool(seen, tool, schema_key):
    require_valid(tool["name"] not in seen.tools, f"tool {tool['name']!r} is listed twice")
    require_valid(tool[schema_key].get("type") == "object", "a tool's schema must be an object")
    combinators = {"anyOf", "oneOf", "allOf", "enum", "const", "not"} & tool[schema_key].keys()
    require_valid(not combinators, f"a tool's schema must not have {combinators} at the top level")
    if tool.get("strict"):
        check_strict(tool[schema_key])
    seen.tools[tool["name"]] = tool[schema_key]
    seen.descriptions[tool["name"]] = tool.get("description", "")


def read_content(role, content):
    if not isinstance(content, list):
        return Message(role, content or "")
    media = []
    for part in content:
        if source := part.get("source"):
            media.append(Media("", source["media_type"], base64.b64decode(source["data"])))
        elif url := part.get("image_url") or part.get("file") or part.get("file_data"):
            url = url if isinstance(url, str) else url.get("url") or url["file_data"]
            kind, data = url.removeprefix("data:").split(";base64,")
            media.append(Media("", kind, base64.b64decode(data)))
    return Message(role, "".join(part.get("text", "") for part in content), media=media)


def build_tool_result(call_id, content):
    message = read_content("tool", content)
    message.call = ToolCall("", id=call_id)
    return message


def split_text(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


class Chat:
    name = "chat"
    too_long = "This model's maximum context length is exceeded."

    def parse_request(self, seen):
        body = seen.body
        caps = [body[key] for key in ("max_tokens", "max_completion_tokens") if key in body]
        require_valid(len(caps) < 2, "max_tokens and max_completion_tokens can't both be set")
        require_valid(body.get("tools") != [], "tools must not be empty")
        seen.cap = caps[0] if caps else None
        for tool in body.get("tools", ()):
            add_tool(seen, tool["function"], "parameters")
        for item in body["messages"]:
            if item["role"] in ("system", "developer"):
                seen.instructions += read_content("user", item["content"]).text
            elif item["role"] == "tool":
                seen.messages.append(build_tool_result(item["tool_call_id"], item["content"]))
            else:
                require_valid(item.get("tool_calls") != [], "tool_calls must not be empty")
                message = read_content(item["role"], item.get("content"))
                message.calls = [
                    ToolCall(each["function"]["name"], each["function"]["arguments"], each["id"])
                    for each in item.get("tool_calls") or ()
                ]
                if {"reasoning_content", "reasoning_details"} & item.keys():
                    (detail,) = item.get("reasoning_details") or [{"signature": None}]
                    thought = {"text": item.get("reasoning_content"), "seal": detail["signature"]}
                    message.echo = thought if any(thought.values()) else None
                seen.messages.append(message)

    def build_reply(self, answer):
        message = {"role": "assistant", "content": answer.text or None}
        if answer.stop == "refusal":
            message.update(content=None, refusal=answer.text)
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning["text"]
            detail = {"type": "reasoning.encrypted", "signature": answer.reasoning["seal"]}
            message["reasoning_details"] = [detail]
        if answer.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function"}
                | {"function": {"name": c.name, "arguments": c.arguments}}
                for c in answer.calls
            ]
        finish = "length" if answer.stop == "cut" else "tool_calls" if answer.calls else "stop"
        body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "loopback"}
        body["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
        if usage := answer.usage:
            body["usage"] = {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            }
        return body

    def iter_events(self, answer, seen):
        body = self.build_reply(answer)
        usage, (choice,) = body.pop("usage", None), body.pop("choices")
        body["object"] = "chat.completion.chunk"
        message = choice["message"]

        def build_chunk(finish=None, **delta):
            return body | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        yield build_chunk(role="assistant")
        for key in ("reasoning_content", "content", "refusal"):
            yield from (build_chunk(**{key: piece}) for piece in split_text(message.get(key) or ""))
        if "reasoning_details" in message:
            yield build_chunk(reasoning_details=message["reasoning_details"])
        for index, each in enumerate(message.get("tool_calls", ())):
            opening = {"index": index, "function": each["function"] | {"arguments": ""}}
            yield build_chunk(tool_calls=[each | opening])
            for piece in split_text(each["function"]["arguments"]):
                yield build_chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield build_chunk(choice["finish_reason"])
        if usage and seen.body.get("stream_options", {}).get("include_usage"):
            yield body | {"choices": [], "usage": usage}
        yield "[DONE]"


class Responses:
    name = "responses"
    too_long = "Your input exceeds the context window of this model."

    def parse_request(self, seen):
        body = seen.body
        seen.cap = body.get("max_output_tokens")
        require_valid(seen.cap is None or seen.cap >= 16, "max_output_tokens must be at least 16")
        seen.instructions = body.get("instructions") or ""
        for tool in body.get("tools", ()):
            add_tool(seen, tool, "parameters")
        for item in body["input"]:
            kind = item.get("type", "message")
            if kind == "function_call_output":
                seen.messages.append(build_tool_result(item["call_id"], item["output"]))
            elif item.get("role") in ("system", "developer"):
                seen.instructions += read_content("user", item["content"]).text
            elif item.get("role") == "user":
                seen.messages.append(read_content("user", item["content"]))
            else:
                if seen.messages[-1].role != "assistant":
                    seen.messages.append(Message("assistant", calls=[]))
                self.add_output(seen.messages[-1], kind, item)

    def add_output(self, message, kind, item):
        if kind == "function_call":
            message.calls.append(ToolCall(item["name"], item["arguments"], item["call_id"]))
        elif kind == "reasoning":
            message.echo = {"text": item["summary"][0]["text"], "seal": item["encrypted_content"]}
        else:
            message.text += read_content("assistant", item["content"]).text

    def build_reply(self, answer):
        output = []
        if answer.reasoning:
            summary = [{"type": "summary_text", "text": answer.reasoning["text"]}]
            sealed = {"summary": summary, "encrypted_content": answer.reasoning["seal"]}
            output.append({"type": "reasoning", "id": "rs_1"} | sealed)
        if answer.text:
            part = {"type": "output_text", "text": answer.text, "annotations": []}
            if answer.stop == "refusal":
                part = {"type": "refusal", "refusal": answer.text}
            said = {"role": "assistant", "status": "completed", "content": [part]}
            output.append({"type": "message", "id": "msg_1"} | said)
        for index, each in enumerate(answer.calls):
            called = {"call_id": each.id, "name": each.name, "arguments": each.arguments}
            output.append({"type": "function_call", "id": f"fc_{index}"} | called)
        body = {"id": "resp_1", "object": "response", "created_at": 1, "model": "loopback"}
        body.update(status="completed", output=output, error=None, incomplete_details=None)
        if answer.stop == "cut":
            body.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        if usage := answer.usage:
            body["usage"] = {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            }
        return body

    def iter_events(self, answer, seen):
        body = self.build_reply(answer)
        opening = body | {"status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": opening}
        for index, item in enumerate(body["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            blank = {key: type(item[key])() for key in item.keys() & _STREAMED_KEYS}
            yield {"type": "response.output_item.added", "item": item | blank} | place
            for part in item.get("content", ()):
                kind = {"type": f"response.{part['type']}.delta", "content_index": 0}
                yield from (kind | place | {"delta": piece} for piece in split_text(answer.text))
            for part in item.get("summary", ()):
                kind, within = "response.reasoning_summary", place | {"summary_index": 0}
                yield {"type": f"{kind}_part.added", "part": part | {"text": ""}} | within
                yield {"type": f"{kind}_text.delta", "delta": part["text"]} | within
            for piece in split_text(item.get("arguments", "")):
                yield {"type": "response.function_call_arguments.delta", "delta": piece} | place
            yield {"type": "response.output_item.done", "item": item} | place
        yield {"type": f"response.{body['status']}", "response": body}


class Messages:
    name = "anthropic"
    too_long = "prompt is too long"

    def parse_request(self, seen):
        body = seen.body
        seen.cap = body.get("max_tokens")
        require_valid(
            "block_binding" not in body.get("thinking", {}), "block_binding is not permitted"
        )
        thinking = body.get("thinking", {}).get("budget_tokens")
        if thinking is not None and seen.cap is not None:
            require_valid(1024 <= thinking < seen.cap, "budget_tokens must be 1024 to max_tokens")
        seen.instructions = read_content("user", body.get("system")).text
        for tool in body.get("tools", ()):
            add_tool(seen, tool, "input_schema")
        for item in body["messages"]:
            blocks = item["content"]
            blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
            require_valid(blocks, "a message must have content")
            texts = [block["text"] for block in blocks if block["type"] == "text"]
            require_valid(all(text.strip() for text in texts), "a text block must not be blank")
            results = [block for block in blocks if block["type"] == "tool_result"]
            require_valid(results == blocks[: len(results)], "tool results must come first")
            require_valid(
                not results or seen.messages[-1].role == "assistant", "results are split up"
            )
            seen.messages += [
                build_tool_result(b["tool_use_id"], b.get("content")) for b in results
            ]
            if rest := blocks[len(results) :]:
                seen.messages.append(self.read_blocks(item["role"], rest))

    def read_blocks(self, role, blocks):
        message = read_content(role, blocks)
        message.calls = []
        for block in blocks:
            if block["type"] == "tool_use":
                require_valid(isinstance(block["input"], dict), "tool_use.input must be an object")
                require_valid(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), "bad tool_use.id")
                message.calls.append(
                    ToolCall(block["name"], json.dumps(block["input"]), block["id"])
                )
            elif block["type"] == "thinking":
                message.echo = {"text": block["thinking"], "seal": block["signature"]}
        return message

    def build_reply(self, answer):
        content = []
        if thought := answer.reasoning:
            sealed = {"thinking": thought["text"], "signature": thought["seal"]}
            content.append({"type": "thinking"} | sealed)
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        for each in answer.calls:
            try:
                arguments = json.loads(each.arguments)
            except ValueError:
                arguments = each.arguments
            content.append({"type": "tool_use", "id": each.id, "name": each.name})
            content[-1]["input"] = arguments
        stops = {"cut": "max_tokens", "refusal": "refusal"}
        stop = stops.get(answer.stop, "tool_use" if answer.calls else "end_turn")
        body = {"id": "msg_1", "type": "message", "role": "assistant", "model": "loopback"}
        body.update(content=content, stop_reason=stop)
        if usage := answer.usage:
            body["usage"] = {
                "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
                "output_tokens": usage.output_tokens,
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": usage.cache_write_tokens,
                "output_tokens_details": {"thinking_tokens": answer.reasoning_tokens},
            }
        return body

    def iter_events(self, answer, seen):
        body = self.build_reply(answer)
        usage = body.pop("usage", None)
        opening = body | {"content": [], "stop_reason": None}
        ending = {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}}
        if usage:
            opening["usage"] = usage | {"output_tokens": 1}
            ending["usage"] = {"output_tokens": usage["output_tokens"]}
        yield {"type": "message_start", "message": opening}
        yield {"type": "ping"}
        calls = iter(answer.calls)
        for index, block in enumerate(body["content"]):
            keys = [key for key in ("thinking", "signature", "text") if key in block]
            split = {k: [block[k]] if k == "signature" else split_text(block[k]) for k in keys}
            deltas = [{"type": f"{k}_delta", k: p} for k in keys for p in split[k]]
            blank = block | dict.fromkeys(keys, "")
            if block["type"] == "tool_use":
                blank["input"] = {}
                written = split_text(next(calls).arguments)
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in written]
            yield {"type": "content_block_start", "index": index, "content_block": blank}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield ending
        yield {"type": "message_stop"}
