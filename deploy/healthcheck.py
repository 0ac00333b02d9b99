"""The container's health check: exits with 0 when the server beside it is ready. The image has no curl."""

import http.client
import os
import sys

# The metrics port, which never has TLS. Not urllib, which would use any proxy that the environment names.
connection = http.client.HTTPConnection("127.0.0.1", int(os.environ.get("TRUNKLINE_METRICS_PORT", 8002)), timeout=4)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != http.HTTPStatus.OK)
