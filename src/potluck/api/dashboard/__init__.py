"""The dashboard: static files that use the same routes as any other client."""

from potluck.api.dashboard.pages import routes, sign_in_page

__all__ = ["routes", "sign_in_page"]
