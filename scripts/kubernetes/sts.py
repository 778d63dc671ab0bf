"""Stands in for AWS's token service on loopback. It prints whose token it was shown, and hands out made-up keys."""

import base64
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

ACTION = "AssumeRoleWithWebIdentity"
KEYS = (
    "<AccessKeyId>made-up-key</AccessKeyId><SecretAccessKey>made-up-secret</SecretAccessKey>"
    "<SessionToken>made-up</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
)


class Exchange(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        form = self.rfile.read(int(self.headers.get("content-length", 0))).decode() or urlsplit(self.path).query
        claims = parse_qs(form)["WebIdentityToken"][0].split(".")[1]
        print(json.loads(base64.urlsafe_b64decode(claims + "=="))["sub"], flush=True)
        self.send_response(200)
        self.end_headers()
        result = f"<{ACTION}Result><Credentials>{KEYS}</Credentials></{ACTION}Result>"
        self.wfile.write(f"<{ACTION}Response>{result}</{ACTION}Response>".encode())

    do_GET = do_POST


HTTPServer(("127.0.0.1", int(sys.argv[1])), Exchange).serve_forever()
