"""Memory-maps the pretrained weights on the `host`. `placement` then quantizes and moves them a block at a time."""
