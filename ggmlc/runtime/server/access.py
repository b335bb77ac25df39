"""Who may call the server."""

import secrets
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from ggmlc.runtime.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def require_local(headers: Mapping[str, str]) -> None:
    """Any web page can send a request to loopback, directly or under a name of its own that points there."""
    urls = {"Host": f"//{headers.get('host', '')}", "Origin": headers.get("origin")}
    for name, url in urls.items():
        if url is not None and not is_loopback(_host_of(url)):
            raise ApiError(403, f"The request's {name} is not this machine. Call the server as localhost or 127.0.0.1.")


def require_key(headers: Mapping[str, str], key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
        raise ApiError(401, "The API key is missing or wrong. Give the one that the server has.", "invalid_api_key")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
