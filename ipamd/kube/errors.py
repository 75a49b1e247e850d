"""The errors of a request to the API server."""

from ipamd.errors import Problem


class ApiError(Problem):
    """`status` is the HTTP status, or 0 if there was no usable answer."""

    def __init__(self, cause: str, remedy: str, status: int = 0) -> None:
        super().__init__(cause, remedy)
        self.status = status

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 429) or self.status >= 500


class NotAdmitted(ApiError):
    """An admission webhook or policy refused a change. RBAC is not the cause."""


class Superseded(ApiError):
    """The client ended the request itself, because its credentials expired or were replaced."""

    def __init__(self) -> None:
        super().__init__("the credentials changed during a request", "it will be sent again")


class TooMany(ApiError):
    """The client gave a list up for its length. It waits `seconds` before the next one."""

    def __init__(self, cause: str, remedy: str, seconds: float) -> None:
        super().__init__(cause, remedy, 413)
        self.seconds = seconds
