"""Serves the dashboard: static files that use the same routes as any other client.

Their Content-Security-Policy lets nothing else run or load, since they show a model's output.
"""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

_FOLDER = Path(__file__).parent
# `mimetypes` asks Windows' registry, which can call scripts plain text. Browsers refuse those.
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page(http: Request) -> Response:
        return _file("index.html", http)

    @router.get("/dashboard/{name:path}")
    async def file(name: str, http: Request) -> Response:
        return _file(name, http)

    return router


def sign_in_page() -> Response:
    """A page with its script and style inline, since every other file needs the key."""
    page = (_FOLDER / "sign-in.html").read_text(encoding="utf-8")
    headers = _headers(_inline(page, "script"), _inline(page, "style"), images="data:")
    headers |= {"Cache-Control": "no-store", "WWW-Authenticate": "Bearer"}
    return Response(page, 401, headers, "text/html")


def _file(name: str, http: Request) -> Response:
    if name not in _files():
        raise HTTPException(404)
    content, tag = _files()[name]
    # Only the page's own scripts can make a blob's address, which they do for a user's pictures.
    headers = _headers("'self'", "'self'", images="'self' blob:")
    headers |= {"Cache-Control": "private, no-cache", "ETag": tag}
    if http.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    return Response(content, 200, headers, _TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Each file and its ETag. A request chooses among these, and never names a path on disk."""
    static = _FOLDER / "static"
    contents = {path: path.read_bytes() for path in static.rglob("*") if path.suffix in _TYPES}
    return {
        path.relative_to(static).as_posix(): (content, f'"{_digest(content)}"')
        for path, content in contents.items()
    }


def _headers(scripts: str, styles: str, *, images: str) -> dict[str, str]:
    policy = (
        f"default-src 'none'; script-src {scripts}; style-src {styles}; img-src {images}; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return {
        "Content-Security-Policy": policy,
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }


def _inline(page: str, tag: str) -> str:
    """The policy's hash source for the page's one element with this tag."""
    (content,) = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
    return f"'sha256-{_digest(content.encode())}'"


def _digest(content: bytes) -> str:
    return base64.b64encode(hashlib.sha256(content).digest()).decode()
