"""What a caller may leave unsaid: the node, its key, and the folder that a path starts from."""

import os
from pathlib import Path

from potluck.node.home import Home
from potluck.node.settings import load_settings

ModelName = str | os.PathLike[str]


def named_url() -> str | None:
    return os.environ.get("POTLUCK_URL", "").strip() or None


def local_urls() -> list[str]:
    """Where this home's node last said that it listens, and where one would by its settings."""
    home = Home.default()
    configured = f"http://127.0.0.1:{load_settings(home.config, {}).port}"
    return list(dict.fromkeys([home.url.read() or configured, configured]))


def api_key() -> str | None:
    return load_settings(Home.default().config, {}).api_key


def whole_name(model: ModelName) -> str:
    """The node has its own working folder, so a path must be whole before it is sent."""
    if not isinstance(model, str):
        return str(Path(model).expanduser().resolve())
    base, colon, quant = model.rpartition(":")
    for text, suffix in ((model, ""), (base, colon + quant)):
        try:
            path = Path(text).expanduser()
            if text and (path.exists() or text.startswith((".", "~")) or path.suffix == ".gguf"):
                return f"{path.resolve()}{suffix}"
        except (OSError, RuntimeError, ValueError):
            pass
    return model
