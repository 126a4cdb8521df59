"""Reads chats in the user's format, and renders them with the model's chat template.

`messages` converts every supported format to the messages that Transformers' templates read. `template` renders them
and finds where a reply starts and ends, and `replies` does so for each reply of a chat, so that its tokens can be
labelled. `chatml.jinja` is the built-in template, for models that have none.
"""
