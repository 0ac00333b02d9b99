import subprocess
import sys

import pytest

from tests.server.support import PATIENCE

# In a process of its own, since it changes how malloc behaves.
BURST = """
import asyncio, resource
from trunkline_server.repository import memory
from trunkline_server.telemetry import Metrics
from trunkline_server.telemetry.stats import Phases

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

async def main():
    memory._IDLE_SECONDS, metrics = 0.01, Metrics()
    keeping = asyncio.create_task(memory.keep_request_memory(metrics))
    await asyncio.sleep(0)
    bodies = [b"x" * 2**20 for _ in range(100)]
    del bodies[::2]
    await asyncio.sleep(0.05)
    kept = resident()
    metrics.attach("m", "1", dict, {}).count_execution(1, Phases())
    while resident() > kept - 40 * 2**20:
        await asyncio.sleep(0.01)
    keeping.cancel()

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_what_a_burst_freed_goes_back_once_the_server_is_idle():
    subprocess.run([sys.executable, "-c", BURST], check=True, timeout=PATIENCE)
