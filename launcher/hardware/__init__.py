"""What a machine has: detected, saved to a file, or named from the catalogue."""
