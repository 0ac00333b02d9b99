"""Two replicas on a local Ray cluster, one of which is killed under traffic. test_ray.py runs this."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import ray
from ray import serve

from tests.production.support import body, first_value, refusal
from tests.server.support import PATIENCE, wait_until
from trunkline_server.ray_serve import application

CALLERS = 3
web = httpx.Client(base_url="http://127.0.0.1:8000/ml", timeout=PATIENCE, trust_env=False)
outcomes, done = Counter(), threading.Event()


def replica_pids():
    time.sleep(1)  # asking in a tight loop would keep Ray's controller from its work
    details = serve.context._get_global_client().get_serve_details()["applications"]["default"]["deployments"]
    return {each["pid"] for each in details["trunkline"]["replicas"] if each["state"] == "RUNNING"}


def keep_calling():
    while not done.wait(0.2):
        reply = web.post("/v2/models/double/infer", json=body())
        assert reply.status_code >= 500 or first_value(reply) == 2
        outcomes[reply.is_success] += 1


def wait_for_answers():
    enough = outcomes[True] + 15
    wait_until(lambda: outcomes[True] > enough)


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
serve.run(application({"model_repository": sys.argv[1], "replicas": "2"}), route_prefix="/ml")
assert "made-up" in refusal(web.post("/v2/models/made-up/infer", json=body()), 404)
assert web.get("/console/state").json()["ready"]

with ThreadPoolExecutor(CALLERS) as threads:
    callers = [threads.submit(keep_calling) for _ in range(CALLERS)]
    try:
        wait_for_answers()
        victim, survivor = replica_pids()
        assert psutil.Process() in psutil.Process(victim).parents() and not outcomes[False]
        os.kill(victim, signal.SIGKILL)
        print("killed a replica", flush=True)
        wait_for_answers()
        wait_until(lambda: len(replica_pids() - {victim}) == 2)
        wait_for_answers()
    finally:
        done.set()
for caller in callers:
    caller.result()
assert survivor in replica_pids()
assert outcomes[False] <= CALLERS, "only requests that were inside the killed replica may fail"
print(f"{outcomes[True]} answered, {outcomes[False]} failed", flush=True)
serve.shutdown()
