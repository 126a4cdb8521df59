"""Reads and tokenizes rows for causal language models: chats, prompts with completions, plain text and token ids."""
