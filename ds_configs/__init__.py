"""The ZeRO presets."""
