"""The HTTP API: OpenAI's, Anthropic's and Ollama's dialects, Potluck's routes and the dashboard.

A request passes `middleware.py`, `auth.py` and `bodies.py`. Its dialect turns it into a
`ChatRequest` for the `Backend`, and formats the events that come back, which `streams.py` sends.
"""
