import os
import sys

import pytest

from tests.production.support import program
from tests.project.processes import ROOT, run

pytestmark = pytest.mark.slow


def test_two_replicas_outlive_the_death_of_one(models, tmp_path):
    """Ray's ports take code from anyone, so it gets a network of its own that has only loopback."""
    # Without this file, Ray asks cloud metadata services where it runs, even with usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    patient = {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "60" for check in ("READY", "HEALTH")}  # for a busy host
    patient |= {"RAY_worker_niceness": "0", "RAY_raylet_start_wait_time_s": "120"}
    isolated = [
        program("unshare"),
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        f'{program("ip")} link set lo up && exec "$@"',
    ]
    scenario = [sys.executable, "-m", "tests.production.ray_scenario", models]
    print(run(*isolated, "sh", *scenario, cwd=ROOT, env=os.environ | quiet | patient))
