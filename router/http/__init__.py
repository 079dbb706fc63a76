"""The router's HTTP front end: the OpenAI, Anthropic and SGLang APIs, and the admin routes."""
