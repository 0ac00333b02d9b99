"""A real Prometheus, with the shipped configuration, scrapes a real server."""

import json
import math
import re

import pytest
import yaml

from tests.production.support import DEPLOY, NUMBERS, body, family, free_port, program, running, status_at
from tests.project.processes import run
from tests.server.repository.support import write
from tests.server.support import ServerProcess, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/trunkline.json").read_text())
ALERTS = DEPLOY / "prometheus/alerts.yml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
HOSTILE = 'a"b\\c{d}<i>'


@pytest.fixture(scope="module")
def query(tmp_path_factory, web):
    prometheus, folder, address = program("prometheus"), tmp_path_factory.mktemp("monitoring"), free_port()
    root = write(folder / "models", NUMBERS | family(2) | {f"{HOSTILE}.onnx": NUMBERS["double.onnx"], "bad.onnx": b"?"})

    def query(expression):
        reply = web.get(f"http://127.0.0.1:{address}/api/v1/query", params={"query": expression}).raise_for_status()
        return [(each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]]

    with ServerProcess(root, "--no-strict-readiness") as server:
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"]["scrape_interval"] = "500ms"
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics]
        write(folder, {"prometheus.yml": yaml.safe_dump(config), "alerts.yml": ALERTS.read_text()})
        with running(prometheus, f"--web.listen-address=127.0.0.1:{address}", *_own_files(folder)):
            wait_until(lambda: status_at(f"http://127.0.0.1:{address}/-/ready") == 200)

            def is_busy():
                for model, priority in (("double", 1), ("relative0", 5), (HOSTILE, 5), ("made-up", 5)):
                    web.post(f"{server.url}/v2/models/{model}/infer", json=body(priority=priority))
                return query('rate(trunkline_request_duration_seconds_count{priority="1"}[1m]) > 0')

            wait_until(is_busy)
            loaded = web.get(f"http://127.0.0.1:{address}/api/v1/rules").json()["data"]["groups"][0]["rules"]
            assert [rule["name"] for rule in loaded] == list(RULES)
            yield query


def _own_files(folder):
    return f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_panel_has_data(query, panel):
    for target in panel["targets"]:
        series = query(target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m"))
        assert any(math.isfinite(value) for _, value in series)
        for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
            assert all(label in labels for labels, _ in series)


@pytest.mark.parametrize("alert", RULES)
def test_every_alert_watches_real_series_and_only_the_true_one_holds(query, alert):
    expression = RULES[alert]["expr"].partition(" unless ")[0]
    for side in re.split(r"\s(?:==|>)\s", expression):
        assert re.fullmatch(r"[\d.]+", side.strip()) or query(side)
    assert bool(query(RULES[alert]["expr"])) == (alert == "TrunklineModelFailedToLoad")


def test_labels_are_the_loaded_models_names(query):
    ((metric, label),) = re.findall(r"label_values\((\w+), (\w+)\)", json.dumps(DASHBOARD["templating"]))
    names = {"double", "triple", "relative0", "relative1", HOSTILE}
    assert {labels[label] for labels, _ in query(metric)} == names
    assert {labels["model"] for labels, _ in query('count by (model) ({model!=""})')} == names


TROUBLES = {
    "TrunklineDown": {'up{job="trunkline"}': "0+0x20"},
    "TrunklineHung": {"trunkline_hung": "1+0x20"},
    "TrunklineNotReady": {"trunkline_ready": "0+0x20"},
    "TrunklineModelFailedToLoad": {"trunkline_failed_models": "1+0x20"},
    "TrunklineRunsFail": {
        'nv_inference_request_failure{reason="BACKEND"}': "0+2x20",
        "nv_inference_request_success": "0+100x20",
    },
    "TrunklineOverloaded": {
        'nv_inference_request_failure{reason="REJECTED"}': "0+6x20",
        "nv_inference_request_success": "0+100x20",
    },
    "TrunklineUrgentRequestsWait": {
        f'trunkline_queue_duration_seconds_bucket{{priority="1", le="{bound}"}}': f"0+{count}x20"
        for bound, count in (("0.1", 90), ("0.25", 100), ("+Inf", 100))
    },
    "TrunklineBatchingDeclined": {"trunkline_model_batching_declined": "1+0x20"},
    "TrunklineMemoryNearLimit": {
        "process_resident_memory_bytes": "95+0x20",
        "trunkline_memory_limit_bytes": "100+0x20",
    },
}


def test_each_trouble_fires_its_alert_and_no_other(tmp_path):
    def case(alert):
        firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in TROUBLES[alert].items()],
            "promql_expr_test": [firing | {"exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]}],
        }

    write(tmp_path, {"cases.yml": yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": list(map(case, RULES))})})
    run(program("promtool"), "test", "rules", tmp_path / "cases.yml")
