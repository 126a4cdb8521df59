"""LoRA and DoRA: which layers get an adapter, and adding a new one or continuing an existing one."""
