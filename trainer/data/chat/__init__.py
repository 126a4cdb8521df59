"""Chats, from the user's format to rendered text.

`messages` converts every supported chat format to the messages that Transformers' templates read, with `content`
for their parts and `tools` for tool definitions and calls. `marked_parts` reads what is not to be trained. What
else they learn of a row goes into `findings`.

`template` renders messages with the model's chat template, in the `call_styles` that it needs, and finds where a
reply starts and ends. `replies` does so for a whole chat, so that `data.causal_encoder` can label its tokens, and
`omissions` finds what the template left out. `call_format` reads generated tool calls back, and
`typed_tokens` keeps the special tokens that a message spells out as text. `clock` fixes the date.
`chatml.jinja` is the built-in template, for models that have none.
"""
