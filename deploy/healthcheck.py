"""The container's health check: exits with 0 when the server beside it is ready. The image has no curl."""

import http.client
import os
import sys

# Not urllib, which would send the request to any proxy that the environment names.
connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["TRUNKLINE_HTTP_PORT"]), timeout=4)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != http.HTTPStatus.OK)
