"""From the user's files to the micro-batches of a step."""
