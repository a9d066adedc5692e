"""Ask Prometheus's query API: wait out passing errors, and keep secrets out of every message."""

import json
import os
import re
import time
from base64 import b64encode
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from gputelemetry.core import limits
from gputelemetry.core.errors import TelemetryError, quoted

T = TypeVar("T")

TOKEN_VARIABLE = "GPUTELEMETRY_PROMETHEUS_TOKEN"
RETRY_AFTER_S = (0.5, 2.0, 6.0, 15.0)
_TIMEOUTS_S = (10, 150)  # to connect, and to answer: Prometheus itself gives up after 120 s
_LONGEST_GET = 2000
_PASSING = (408, 429, 500, 502, 503)
_TOO_MUCH = re.compile(r"(?i)too many samples|exceed|limit|timed? ?out|timeout|too large|maxSamples")


class TooMuchError(TelemetryError):
    """The server would answer a smaller question."""


class _PassingError(TelemetryError):
    """The same question may be answered in a moment."""

    wait_s = 0.0


def public_url(url: str) -> str:
    """The server's base address, without a password or anything else that may be secret."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path + parts.query + parts.fragment:
        raise TelemetryError("--prometheus is not an HTTP address.", "Give one such as http://monitor:9090.")
    path = re.sub(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


class Client:
    def __init__(self, url: str) -> None:
        import requests

        self.url = public_url(url)
        login = urlsplit(url if "://" in url else f"http://{url}")
        self._secrets: list[str] = []
        self._session = requests.Session()
        if token := os.environ.get(TOKEN_VARIABLE, "").strip().removeprefix("Bearer "):
            if not re.fullmatch(r"[!-~]+", token):
                raise TelemetryError(f"{TOKEN_VARIABLE} holds blanks or odd characters.", "Set it to the token alone.")
            self._authorize("Bearer", token)
        elif login.username:
            pair = f"{unquote(login.username)}:{unquote(login.password or '')}"
            self._authorize("Basic", b64encode(pair.encode()).decode())
            self._secrets += filter(None, [unquote(login.password or "")])

    def _authorize(self, scheme: str, secret: str) -> None:
        from requests import PreparedRequest

        # As `auth`, requests drops it on a redirect to another host, and ~/.netrc cannot replace it.
        def sign(request: PreparedRequest) -> PreparedRequest:
            request.headers["Authorization"] = f"{scheme} {secret}"
            return request

        self._session.auth = sign
        self._secrets.append(secret)

    def close(self) -> None:
        self._session.close()

    def query(self, expression: str, at_s: int, parse: Callable[[bytes], T]) -> T:
        """What `parse` makes of the JSON answer to an instant query. It raises for one that was cut short."""
        waits = iter(RETRY_AFTER_S)
        while True:
            try:
                answer = self._ask({"query": expression, "time": str(at_s)})
                try:
                    return parse(answer)
                except TelemetryError as error:
                    raise _PassingError(error.cause, "Check the network, then run this again.") from None
            except _PassingError as error:
                if (wait_s := next(waits, None)) is None:
                    raise TelemetryError(error.cause, error.cure, self.url) from None
                time.sleep(max(wait_s, error.wait_s))

    def _ask(self, form: dict[str, str]) -> bytes:
        import requests

        is_short = len(form["query"]) <= _LONGEST_GET
        method, params, data = ("GET", form, None) if is_short else ("POST", None, form)
        try:
            with self._session.request(
                method, f"{self.url}/api/v1/query", params=params, data=data, timeout=_TIMEOUTS_S, stream=True
            ) as response:
                body = bytearray()
                for piece in response.iter_content(2**20):
                    body += piece
                    if len(body) > limits.JSON_DOCUMENT_BYTES:
                        raise TooMuchError("the answer is too large")
        except requests.exceptions.SSLError as error:
            cure = "Point REQUESTS_CA_BUNDLE at your site's certificates, or check that the server speaks https."
            raise TelemetryError(f"no secure connection: {self._reason(error)}.", cure, self.url) from None
        except requests.ReadTimeout:
            raise TooMuchError("the answer takes too long") from None
        except requests.RequestException as error:
            cure = "Check the address and that the server is up, then run this again."
            raise _PassingError(f"no answer: {self._reason(error)}.", cure) from None
        content = self._scrubbed(bytes(body))
        if response.status_code == 200 and re.search(rb'"status"\s*:\s*"success"', content):
            return content
        raise self._refusal(response.status_code, content, response.headers.get("Retry-After", ""))

    def _refusal(self, status: int, content: bytes, retry_after: str) -> TelemetryError:
        try:
            said = str(json.loads(content)["error"])
        except (ValueError, KeyError, TypeError, RecursionError):
            said = " ".join(re.sub(r"<[^<>]*>", " ", content[:2000].decode(errors="replace")).split())
        cause = f"the server answered {status}: {quoted(said, 200)}."
        if status in (401, 403):
            return TelemetryError(cause, f"Put a token that it accepts in {TOKEN_VARIABLE}.", self.url)
        if status in (413, 504) or (status in (400, 422, 503) and _TOO_MUCH.search(said)):
            return TooMuchError(cause.rstrip("."))
        if status in _PASSING:
            error = _PassingError(cause, "Run this again when it has recovered.")
            error.wait_s = min(int(retry_after), 60) if re.fullmatch(r"[0-9]{1,6}", retry_after) else 0
            return error
        if status in (400, 422):
            return TelemetryError(cause, 'Check --selector, which takes matchers such as cluster="a".', self.url)
        return TelemetryError(cause, "Give the address under which /api/v1/query answers.", self.url)

    def _scrubbed(self, content: bytes) -> bytes:
        """A proxy may quote our request in its error or warning."""
        is_plain_data = content.startswith(b'{"status":"success"') and b'"warnings"' not in content
        for secret in [] if is_plain_data else self._secrets:
            if len(secret) >= 8 or b'"resultType"' not in content:  # a short one could be part of a reading
                content = content.replace(secret.encode(), b"(secret)")
        return content

    def _reason(self, error: BaseException) -> str:
        """The first cause. The errors around it repeat the whole query."""
        while (inner := error.__cause__ or error.__context__) is not None:
            error = inner
        return self._scrubbed(str(error).encode()).decode()[:200]
