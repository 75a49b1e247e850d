"""Removes credentials and tokens from the files of a bug report."""

import re
from collections.abc import Mapping

MASK = "[redacted]"

_NAME = r"secret|token|passw(?:or)?d|credential|authorization|signature|(?:api|access|private).?key"
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_MIN_LENGTH = 8
# Each match is replaced by its group 1 and the mask.
_PATTERNS = (
    r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)",
    r"(?i)(\b(?:bearer|basic) )[\w.~+/=-]{8,}",
    rf"""(?i)((?:{_NAME}|key-data)[\w.-]{{0,40}}\\?["']?[ \t]*[=:][ \t]*\\?["'])[^"'\n]+""",
    rf"""(?i)((?:{_NAME}|key-data)[\w.-]{{0,40}}\\?["']?[ \t]*[=:][ \t]*)[^\s"'\\]+""",
    r"(://)[^\s/]+(?=@)",
    r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"()\beyJ[\w-]+\.[\w-]+\.[\w-]*",
    r"()\bk8s-aws-v1\.[\w-]+",
    # A secret key or a session token. Unlike IDs and paths, these mix cases and digits.
    r"()(?<![A-Za-z0-9+/])(?=[a-z0-9+/]*[A-Z])(?=[A-Z0-9+/]*[a-z])(?=[A-Za-z+/]*\d)"
    r"[A-Za-z0-9+/]{40,}=*",
)


class Redactor:
    """Finds secrets by pattern. Also masks the value of each secret variable in the environment."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        values = {value for name, value in environment.items() if _SECRET_NAME.search(name)}
        self._known = sorted((v for v in values if len(v) >= _MIN_LENGTH), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        for pattern in _PATTERNS:
            text = re.sub(pattern, rf"\1{MASK}", text)
        return text

    def document(self, value: object) -> object:
        """Redacts each string separately, so that the result is still valid JSON."""
        match value:
            case dict():
                return {
                    key: MASK if _SECRET_NAME.search(str(key)) else self.document(item)
                    for key, item in value.items()
                }
            case list() | tuple() | set() | frozenset():
                return [self.document(item) for item in value]
            case None | bool() | int() | float():
                return value
        return self.text(str(value))
