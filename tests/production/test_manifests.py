"""The deployment files, built by their own tools and held against what the server really takes."""

import json
import re

import pytest
import yaml

from tests.production.support import DEPLOY, body, first_value, program
from tests.project.processes import ROOT, run
from tests.server.repository.support import scaler, write
from trunkline_server.cli.options import FIELDS, read_settings


def build(folder):
    return {each["kind"]: each for each in yaml.safe_load_all(run(program("kustomize"), "build", DEPLOY / folder))}


@pytest.mark.parametrize("variant", ["base", "cuda"])
def test_the_kubernetes_objects_fit_each_other_and_the_server(variant, monkeypatch):
    objects = build(f"kubernetes/{variant}")
    deployment, config = objects["Deployment"], objects["ConfigMap"]
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
    for name, value in config["data"].items():
        assert name.removeprefix("TRUNKLINE_").lower() in FIELDS
        monkeypatch.setenv(name, value)
    settings = read_settings({})

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": settings.http_port, "grpc": settings.grpc_port, "metrics": settings.metrics_port}
    assert {port["targetPort"] for port in objects["Service"]["spec"]["ports"]} == {"http", "grpc"}
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings.shutdown_delay_secs + settings.exit_timeout_secs
    selectors = [objects[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodDisruptionBudget")]
    assert [*selectors, objects["Service"]["spec"]["selector"]] == [pod["metadata"]["labels"]] * 3
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]  # each `apply` would undo the autoscaler's work
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == container["image"].endswith(":cuda")
    assert container["image"].endswith(":cuda") == (variant == "cuda")


def test_kserves_arguments_serve_a_bare_model_under_the_services_name(serve, web, tmp_path):
    """The same server answers the Deployment's probes."""
    (container,) = build("kserve")["ServingRuntime"]["spec"]["containers"]
    mounted = write(tmp_path / "models", {"exported.onnx": scaler(2)})
    command, *arguments = (
        re.sub(r"-port=\d+", "-port=0", each).replace("/mnt/models", str(mounted)).replace("{{.Name}}", "fraud")
        for each in container["args"]
    )
    server = serve(*arguments, "--shutdown-delay-secs=0")
    assert command == "serve"
    assert first_value(web.post(f"{server.url}/v2/models/fraud/infer", json=body())) == 2

    (container,) = build("kubernetes/base")["Deployment"]["spec"]["template"]["spec"]["containers"]
    for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
        assert web.get(f"http://{getattr(server, probe['port'])}{probe['path']}").status_code == 200


def test_compose_wires_the_three_services_on_loopback_only():
    services = json.loads(run(program("docker-compose"), "config", "--format=json", cwd=ROOT))["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert f" AS {services['trunkline']['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    mounts = {each["target"]: ROOT / each["source"] for service in services.values() for each in service["volumes"]}
    listening = {f"{name}:{port['target']}" for name, service in services.items() for port in service["ports"]}

    def mounted(path):
        (file,) = (source / path[len(target) + 1 :] for target, source in mounts.items() if path.startswith(target))
        return yaml.safe_load(file.read_text())

    (job,) = mounted("/etc/prometheus/prometheus.yml")["scrape_configs"]
    (source,) = mounted("/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert {*job["static_configs"][0]["targets"], source["url"].removeprefix("http://")} <= listening
    (provider,) = mounted("/etc/grafana/provisioning/dashboards/trunkline.yml")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home.startswith(provider["options"]["path"]) and mounted(home)["panels"]
