"""Ways to spend time in order to hold fewer activations: checkpointing, offload and tiling."""
