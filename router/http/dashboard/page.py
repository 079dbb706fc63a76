"""The page at `/`. It is sent as one document, so no link of its own breaks behind a proxy."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

# They become one module, so each may use the names of the others.
_SCRIPTS = ("dom", "api", "fleets", "plots", "requests", "prompt", "main")


def page_route() -> Route:
    def read(name: str) -> str:
        return (files("splitserve.router.http.dashboard") / "static" / name).read_text("utf-8")

    style, script = read("page.css"), "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no string can become markup, even by mistake
        "trusted-types 'none'",
    )
    headers = {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }

    async def show_page(request: Request) -> HTMLResponse:
        return HTMLResponse(html, headers=headers)

    return Route("/", show_page)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
