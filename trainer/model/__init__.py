"""Finding, building and loading the model."""
