"""One checkpoint format for every backend."""
