"""The child processes that run libllama, which aborts on a bad file or a failed allocation."""
