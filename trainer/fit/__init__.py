"""The memory model, and the settings that it picks for one device."""
