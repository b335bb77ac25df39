"""Errors in OpenAI's shape."""

from typing import Any

from ggmlc.support.errors import ActivationOverflowError, GgmlcError, OutOfMemoryError, TooLongError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception, by_client: bool) -> ApiError:
        """`by_client` says that the request was still being checked."""
        match error:
            case ApiError():
                return error
            case TooLongError():
                return cls(400, str(error), "context_length_exceeded")
            case GgmlcError():
                refused = by_client and not isinstance(error, ActivationOverflowError | OutOfMemoryError)
                return cls(400 if refused else 500, str(error))
        return cls(500, f"ggmlc failed with an unexpected {type(error).__name__}. Please report that.")

    @property
    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
