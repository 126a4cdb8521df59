"""Small helpers that any package may use: errors, units, text files, optional packages and users' code. No torch."""
