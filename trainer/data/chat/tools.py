"""Converts tool definitions and tool calls to OpenAI's form, which is the one that chat templates read."""

from typing import Any

from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.readers.rows import RowError, keyed, structured

Tool = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`."""
Call = dict[str, Any]
"""`{"type": "function", "function": {"name", "arguments"}}`, and an `id` if the row gives one."""

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_DECLARATION_KEYS = ("functionDeclarations", "function_declarations")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_CALL_ID_KEYS = ("call_id", "tooluseid", "id")


def _json_schema(value: Any) -> Any:
    """Writes the type names of a Gemini schema as JSON Schema does, in lower case."""
    if not isinstance(value, dict):
        return [_json_schema(item) for item in value] if isinstance(value, list) else value
    return {
        key: item.lower() if key == "type" and item in _GEMINI_TYPES else _json_schema(item)
        for key, item in value.items()
    }


def _function(written: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's definition with its schema under `parameters`, and without the keys that only an API reads."""
    function = {}
    for key, value in written.items():
        if key in _SCHEMA_KEYS and "parameters" not in written:
            is_wrapped = isinstance(value, dict) and list(value) == ["json"]
            function["parameters"] = structured(value["json"]) if is_wrapped else value
        elif key != "cache_control" and (key, value) != ("type", "function"):
            function[key] = value
    return function


def _objects(value: Any) -> list[dict[str, Any]]:
    value = structured(value)
    objects = [structured(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in objects):
        raise RowError("the tools should be a list of JSON objects, each with a name. Fix or remove them")
    return objects


def _functions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """The functions that one entry of a list of tools defines. Gemini's entries hold several."""
    if key := next((key for key in _DECLARATION_KEYS if tool.get(key) is not None), None):
        others = {name: value for name, value in tool.items() if name != key and value is not None}
        functions = [_json_schema(_function(each)) for each in _objects(tool[key])]
        return [*functions, others] if others else functions
    if list(tool) == ["cachePoint"]:
        return []
    return [_function(each) for each in _objects(tool.get("toolSpec", tool))]


def read_tools(value: Any) -> list[Tool]:
    """Reads OpenAI, Anthropic, Gemini or Bedrock tool definitions, as objects or JSON text. Raises `RowError`."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    tools = []
    for tool in _objects(value):
        if "function" in tool:
            tools.append(tool)
        else:
            tools += [{"type": "function", "function": function} for function in _functions(tool)]
    return tools


def _read_call(written: Any, findings: Findings) -> Call:
    call = keyed(written) if isinstance(written, dict) else {}
    inner = call.get("function", written)
    function = keyed(inner) if isinstance(inner, dict) else {}
    if not function.get("name"):
        raise RowError('a tool call should look like {"name": "...", "arguments": {...}}. Fix it')
    key = next((key for key in _ARGUMENT_KEYS if key in function), "")
    arguments = {} if function.get(key) in (None, "") else structured(function[key])
    id_key = next((key for key in _CALL_ID_KEYS if call.get(key)), "")
    findings.account(written, ("type", "function", "name", "status", key, id_key), "tool_calls.")
    if inner is not written:
        findings.account(inner, ("name", key), "tool_calls.function.")
    identity = {"id": call[id_key]} if id_key else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_calls(value: Any, findings: Findings) -> list[Call]:
    """Reads one tool call or a list of them, as objects or JSON text. Raises `RowError`."""
    value = structured(value)
    return [
        _read_call(structured(call), findings) for call in (value if isinstance(value, list) else [value])
    ]
