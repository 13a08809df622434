"""Puts the dashboards into a Grafana, through its HTTP API."""

import re
from typing import Any
from urllib.parse import urlsplit

import requests
from grafana_api.grafana_api import GrafanaException
from grafana_api.grafana_face import GrafanaFace

from hybridpca.errors import GrafanaError, SettingError
from hybridpca.observe.dashboards import DATA_SOURCE_UID, dashboards
from hybridpca.redaction import shown

TOKEN_VARIABLE = "GRAFANA_TOKEN"

_FOLDER = "hybridpca"
_USUAL_PROMETHEUS = "http://localhost:9090"
_TIMEOUT_SECONDS = 20
_CHECK_URL = "Give Grafana's own address, with any sub-path, as in https://example.org/grafana."
_REMEDIES = {
    401: f"Put a service account's token into {TOKEN_VARIABLE}.",
    403: "The token's account must be allowed to write folders, dashboards and data sources, as an Admin is.",
    404: _CHECK_URL,
}


class Grafana:
    def __init__(self, url: str, token: str) -> None:
        self._label = shown(url).rstrip("/")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise SettingError(
                f"The URL is {self._label}, but must be http or https, with no user or query. {_CHECK_URL}"
            )
        # Otherwise an error of the HTTP library would quote it.
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise SettingError(f"{TOKEN_VARIABLE} is empty, or has spaces or unusual letters. {_REMEDIES[401]}")
        self._token, prefix = token, parts.path.strip("/")
        self._api = GrafanaFace(
            token, parts.netloc, None, prefix and f"{prefix}/", parts.scheme, timeout=_TIMEOUT_SECONDS
        ).api
        # A redirect would turn a POST into a GET, which may seem to succeed.
        self._api.s.max_redirects = 0

    def provision(self, prometheus: str | None) -> list[str]:
        """The dashboards' addresses."""
        if self._ask("GET", f"/folders/{_FOLDER}", may_lack=True) is None:
            self._ask("POST", "/folders", {"uid": _FOLDER, "title": _FOLDER})
        # Grafana 13 finds data sources by uid only, which grafana-api has no methods for.
        path = f"/datasources/uid/{DATA_SOURCE_UID}"
        if (found := self._ask("GET", path, may_lack=True)) is None:
            source = {"uid": DATA_SOURCE_UID, "name": DATA_SOURCE_UID, "type": "prometheus", "access": "proxy"}
            self._ask("POST", "/datasources", source | {"url": prometheus or _USUAL_PROMETHEUS})
        elif prometheus not in (None, found.get("url")):
            self._ask("PUT", path, found | {"url": prometheus})
        for definition in dashboards().values():
            self._ask("POST", "/dashboards/db", {"dashboard": definition, "folderUid": _FOLDER, "overwrite": True})
        return [f"{self._label}/d/{uid}" for uid in dashboards()]

    def _ask(self, method: str, path: str, body: object = None, may_lack: bool = False) -> dict[str, Any] | None:
        replies: list[requests.Response] = []
        # grafana-api raises all sorts of errors for a body that it does not expect, so go by the reply itself.
        self._api.s.hooks["response"] = [lambda reply, **_: replies.append(reply)]
        try:
            if isinstance(answer := getattr(self._api, method)(path, json=body), dict):
                return answer
        except (GrafanaException, requests.RequestException, ValueError, TypeError, KeyError) as error:
            if not replies:
                raise self._error(
                    f"cannot be reached ({type(error).__name__}). Check the address and that it runs."
                ) from None
        status, reply = replies[-1].status_code, replies[-1]
        if status == requests.codes.not_found and may_lack:
            return None
        if reply.is_redirect:
            raise self._error(f"redirects to {shown(reply.headers['location'])}. {_CHECK_URL}")
        if reply.ok:
            raise self._error(f"does not answer as Grafana's API does. {_CHECK_URL}")
        said = " ".join(reply.text.split()) if "json" in reply.headers.get("content-type", "") else reply.reason
        raise self._error(
            f"answered {method} /api{path} with {status} ({said}). {_REMEDIES.get(status, 'See its log.')}"
        )

    def _error(self, text: str) -> GrafanaError:
        return GrafanaError(f"{self._label} {text}".replace(self._token, "(the token)"))
