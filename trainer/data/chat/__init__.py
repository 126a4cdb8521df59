"""Chats, from the user's format to rendered text.

`messages` converts every supported chat format to the messages that Transformers' templates read, with `content`
for their parts and `tools` for tool definitions and calls. What else it learns of a row goes into `findings`.

`template` renders messages with the model's chat template, in the `call_styles` that it needs, and finds where a
reply starts and ends. `replies` does so for a whole chat, so that `data.causal_encoder` can label its tokens, and
`omissions` finds what the template left out. `call_format` reads generated tool calls back.
`chatml.jinja` is the built-in template, for models that have none.
"""
