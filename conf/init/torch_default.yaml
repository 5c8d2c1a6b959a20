name: torch_default
