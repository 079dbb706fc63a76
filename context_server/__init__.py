"""The context phase: computing prompts, and leasing their KV to whoever decodes them."""
