"""OpenAI's protocol over HTTP, for one task. It needs the extra `serve`."""

from fusewright.hub.extras import require

for _module in ("fastapi", "httptools", "prometheus_client", "python_multipart", "uvicorn"):
    require(_module, "serve")

from fusewright.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
