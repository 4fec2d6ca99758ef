"""moto's S3 server on loopback, behind a gate that can hold or cut off requests."""

import logging
import re
import threading

import requests
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

REFUSAL = b"<Error><Code>AccessDenied</Code><Message>The store is cut off</Message></Error>"


class Store:
    """`gate(client, method, path)` may wait, and returns None, "refuse" or "lose the reply"."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.reset()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        with requests.Session() as session:
            session.trust_env = False
            session.put(f"http://127.0.0.1:{self.port}/runs").raise_for_status()

    def reset(self):
        self.gate = lambda client, method, path: None
        self.writes = []  # the client and the path of each that took effect

    def _serve(self, environ, start_response):
        found = re.search(r"Credential=([\w-]+)", environ.get("HTTP_AUTHORIZATION", ""))
        client = found and found[1]
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        verdict = self.gate(client, method, path)
        if verdict != "refuse" and method == "PUT":
            self.writes.append((client, path))
        if verdict is None:
            return self._moto(environ, start_response)
        if verdict == "lose the reply":
            list(self._moto(environ, lambda *_: None))
        start_response("403 Forbidden", [("Content-Length", str(len(REFUSAL)))])
        return [REFUSAL]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
