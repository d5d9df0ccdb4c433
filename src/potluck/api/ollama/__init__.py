"""Ollama's dialect: chat, generate, and managing models."""
