"""Chat templates that write tool calls as the model families do, each with a call in that form."""

_CHATML = """{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' if tools }}
{%- for m in messages -%}<|im_start|>{{ m.role + '\n' }}THINK{{ m.content }}
{%- for c in m.tool_calls or [] -%}{{ '\n' if m.content or not loop.first }}CALL{%- endfor -%}
{{ '<|im_end|>\n' }}{%- endfor -%}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""
_EMPTY_REASONING = "{{ '<think>\n\n</think>\n\n' if loop.last and m.role == 'assistant' }}"
_JSON_CALL = """<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>"""
_XML_CALL = """<tool_call>
<function={{ c.function.name }}>
{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_LLAMA3 = """{{ bos_token }}{{ '<|start|>system<|stop|>' + tools | tojson + '<|eot_id|>' if tools }}
{%- for m in messages -%}<|start|>{{ m.role }}<|stop|>
{%- if m.tool_calls -%}
{{ raise_exception('One call at a time') if m.tool_calls | length > 1 -}}
{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
{%- else -%}{{ m.content }}{%- endif -%}<|eot_id|>
{%- endfor -%}{{ '<|start|>assistant<|stop|>' if add_generation_prompt }}"""
_MISTRAL = """{{ bos_token }}{{ '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' if tools }}
{%- for m in messages -%}
{%- if m.role == 'assistant' -%}{{ m.content }}CALLS{{ eos_token }}
{%- else -%}[INST]{{ m.content }}[/INST]{%- endif -%}{%- endfor -%}"""
_MISTRAL_LIST = """{%- if m.tool_calls -%}[TOOL_CALLS] [{% for c in m.tool_calls -%}
{{ raise_exception('An id has nine characters') if c.id is undefined or c.id | length != 9 -}}
{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{%- endfor -%}]{%- endif -%}"""
_MISTRAL_NAMED = """{%- for c in m.tool_calls or [] -%}
[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{%- endfor -%}"""

SPECIAL_TOKENS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|start|>",
    "<|stop|>",
    "<|eot_id|>",
    "[TOOL_CALLS]",
    "[ARGS]",
]
TEMPLATES = {
    "qwen": _CHATML.replace("THINK", _EMPTY_REASONING).replace("CALL", _JSON_CALL),
    "qwen-coder": _CHATML.replace("THINK", "").replace("CALL", _XML_CALL),
    "llama3": _LLAMA3,
    "mistral-list": _MISTRAL.replace("CALLS{{", _MISTRAL_LIST + "{{"),
    "mistral": _MISTRAL.replace("CALLS{{", _MISTRAL_NAMED + "{{"),
}
