"""Stands in for Grafana. It has only the routes that Grafana 13 has, and keeps what is pushed to it."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, VIEWER_TOKEN = "glsa_admin_0123", "glsa_viewer_0123"


class StandIn(BaseHTTPRequestHandler):
    def answer(self):
        server, size = self.server, int(self.headers.get("Content-Length", 0))
        body, token = (
            json.loads(self.rfile.read(size) or "null"),
            self.headers.get("Authorization", "").removeprefix("Bearer "),
        )
        if self.path.startswith("/moved/"):
            return self.send(301, "", Location=self.path.replace("/moved", server.prefix))
        if self.path.startswith("/site/"):
            return self.send(200, "<html>Welcome</html>")
        if not self.path.startswith(f"{server.prefix}/api/"):
            return self.send(404, "<html>Not here</html>")
        path = self.path.removeprefix(server.prefix)
        if not any(route.fullmatch(f"{self.command}\t{path}") for route in server.routes):
            server.unknown.append(path)
            return self.send(404, {"message": "Not found"})
        if token not in (TOKEN, VIEWER_TOKEN):
            return self.send(401, {"message": f"Invalid API key {token}"})
        if self.command == "GET":
            return self.send(*(200, server.kept[path]) if path in server.kept else (404, {"message": "Not found"}))
        return self.send(*self.write(path, body) if token == TOKEN else (403, {"message": "Permission denied"}))

    do_GET = do_POST = do_PUT = answer

    def write(self, path, body):
        kept = self.server.kept
        if path == "/api/dashboards/db":
            place, replaces = f"/api/dashboards/uid/{body['dashboard']['uid']}", body.get("overwrite")
            if f"/api/folders/{body['folderUid']}" not in kept:
                return 400, {"message": "folder not found"}
            body = {"dashboard": body["dashboard"], "meta": {"folderUid": body["folderUid"]}}
        else:
            replaces = self.command == "PUT"
            place = path if replaces else f"{path}{'/uid' * (path == '/api/datasources')}/{body['uid']}"
        if place in kept and not replaces:
            return 409, {"message": "already exists"}
        kept[place] = body
        return 200, {"status": "success"}

    def send(self, status, content, **headers):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        kind = "text/html" if isinstance(content, str) else "application/json"
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(routes_file, prefix=""):
    """Yields its address, without the prefix."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.routes = [re.compile(re.sub(r"\{\w+\}", "[^/]+", line)) for line in routes_file.read_text().splitlines()]
        server.prefix, server.kept, server.unknown = prefix, {}, []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert not server.unknown
