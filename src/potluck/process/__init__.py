"""The one way to run a child process: supervising it, and the pipes to and from it."""
