"""The chart as Helm renders it, and the dashboard against a live server's metrics."""

import hashlib
import json
import re
import shutil
import subprocess
from urllib.request import urlopen

import pytest
import yaml

from latechunk_cli.app import parse_command
from support import ROOT

CHART = ROOT / "deploy/chart"
VALUES = {
    "image": "latechunk:test",
    "apiKeySecret": "key",
    "bundle": {"remote": ":s3,env_auth:bucket/bundle", "manifestSha256": "0" * 64},
}

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")


def run_helm(*command, **values):
    arguments = ["helm", *command, CHART, "--values=-", "--kube-version=1.31.0"]
    return subprocess.run(
        arguments, input=json.dumps(VALUES | values), capture_output=True, text=True
    )


def render_chart(**values):
    result = run_helm("template", "embed", **values)
    assert result.returncode == 0, result.stderr
    return {
        (resource["kind"], resource["metadata"]["name"]): resource
        for resource in yaml.safe_load_all(result.stdout)
        if resource
    }


def get_pod_spec(objects, pool):
    return objects["StatefulSet", f"embed-{pool}"]["spec"]["template"]["spec"]


@needs_helm
def test_chart_passes_strict_lint():
    result = run_helm("lint", "--strict")
    assert result.returncode == 0, result.stdout


@needs_helm
@pytest.mark.parametrize("pool", ["queries", "documents"])
def test_pool_resources_are_consistent_and_serve_accepts_args(pool):
    objects = render_chart(
        tlsSecret="tls", aliases=["a: b"], podMonitor=True, apiKeysFileSecret="keys"
    )
    name, spec = f"embed-{pool}", get_pod_spec(objects, pool)
    [server] = spec["containers"]
    options = parse_command(server["args"]).keywords
    assert (bool(options["queries_only"]), options["alias"]) == (pool == "queries", ["a: b"])
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports == {kind: options[f"{kind}_port"] for kind in ports}
    assert server["readinessProbe"]["httpGet"] == {
        "path": "/ready",
        "port": "api",
        "scheme": "HTTPS",
    }
    assert server["resources"]["limits"]["nvidia.com/gpu"] == 1

    stateful_set = objects["StatefulSet", name]["spec"]
    volumes = [
        *spec["volumes"],
        *(claim["metadata"] for claim in stateful_set["volumeClaimTemplates"]),
    ]
    assert sorted(volume["name"] for volume in volumes) == sorted(
        mount["name"] for mount in server["volumeMounts"]
    )
    labels = stateful_set["template"]["metadata"]["labels"]
    assert objects["Service", name]["spec"]["clusterIP"] == "None"
    for service in (name, f"{name}-api"):
        assert objects["Service", service]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"] == labels
    assert objects["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name


@needs_helm
def test_pool_values_extend_or_replace_release_values():
    def create_affinity(key):
        term = {"matchExpressions": [{"key": key, "operator": "Exists"}]}
        required = {"nodeSelectorTerms": [term]}
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}

    variables = [{"name": "A", "value": "a: b"}, {"name": "B", "value": "1"}]
    pool = {"affinity": create_affinity("l4"), "podLabels": {"tier": 1}, "extraEnv": variables[1:]}
    objects = render_chart(
        runtimeClassName="nvidia",
        affinity=create_affinity("h100"),
        podLabels={"team": "search", "tier": "batch"},
        extraEnv=variables[:1],
        pools={"queries": pool},
    )
    for name, key, tier, count in (("queries", "l4", "1", 2), ("documents", "h100", "batch", 1)):
        spec, stateful_set = get_pod_spec(objects, name), objects["StatefulSet", f"embed-{name}"]
        assert (spec["runtimeClassName"], spec["affinity"]) == ("nvidia", create_affinity(key))
        assert spec["containers"][0]["env"][-count:] == variables[:count]
        selector = stateful_set["spec"]["selector"]["matchLabels"]
        assert "team" not in selector  # a selector is immutable
        labels = stateful_set["spec"]["template"]["metadata"]["labels"]
        assert labels == selector | {"team": "search", "tier": tier}


@needs_helm
def test_monitor_and_network_policy_select_the_pods():
    objects = render_chart(
        podMonitor=True, monitoringLabels={"release": "stack"}, networkPolicy={"enabled": True}
    )
    monitor, policy = objects["PodMonitor", "embed"], objects["NetworkPolicy", "embed"]["spec"]
    assert monitor["metadata"]["labels"] == {"release": "stack"}
    for pool in ("queries", "documents"):
        labels = objects["StatefulSet", f"embed-{pool}"]["spec"]["template"]["metadata"]["labels"]
        for selector in (monitor["spec"]["selector"], policy["podSelector"]):
            assert {}.items() < selector["matchLabels"].items() <= labels.items()
    peers = {port["port"]: rule["from"] for rule in policy["ingress"] for port in rule["ports"]}
    assert peers == {
        "grpc": [{"podSelector": {}}],
        "api": [{"podSelector": {}}],
        "metrics": [{"namespaceSelector": {}}],
    }


@needs_helm
def test_chart_sets_keys_file_log_format_and_alert_rules():
    objects = render_chart(
        apiKeySecret="",
        apiKeysFileSecret="team-keys",
        logFormat="json",
        prometheusRule=True,
        monitoringLabels={"release": "stack"},
    )
    spec = get_pod_spec(objects, "queries")
    [server] = spec["containers"]
    options = parse_command(server["args"]).keywords
    keys_file = options["api_keys_file"]
    assert options["log_format"] == "json"
    assert "LATECHUNK_API_KEY" not in [variable["name"] for variable in server["env"]]
    mount = {"name": "keys", "mountPath": str(keys_file.parent), "readOnly": True}
    assert mount in server["volumeMounts"]
    secret = {"secretName": "team-keys", "items": [{"key": "keys.json", "path": keys_file.name}]}
    assert {"name": "keys", "secret": secret} in spec["volumes"]
    rule = objects["PrometheusRule", "embed"]
    assert rule["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert rule["metadata"]["labels"] == {"release": "stack"}


@needs_helm
def test_network_policy_without_peers_closes_the_ports():
    """In Kubernetes, a rule with an empty `from` admits every source."""
    objects = render_chart(networkPolicy={"enabled": True, "clients": [], "metricsScrapers": []})
    policy = objects["NetworkPolicy", "embed"]["spec"]
    assert (policy["policyTypes"], policy["ingress"]) == (["Ingress"], None)


@needs_helm
def test_single_pool_verifies_bundle_from_volume(tmp_path):
    bundle = {"volume": {"nfs": {"server": "files", "path": "/"}}, "path": "v1"}
    bundle["manifestSha256"] = hashlib.sha256(b"{}").hexdigest()
    pools = {"queries": None, "documents": {"autoscaling": {"enabled": False}}}
    objects = render_chart(bundle=bundle, pools=pools, compileCache={"enabled": False})
    assert {kind for kind, _ in objects} == {"StatefulSet", "Service", "PodDisruptionBudget"}
    assert not any("queries" in name for _, name in objects)
    [check] = get_pod_spec(objects, "documents")["initContainers"]
    assert check["args"][1] == "/bundle/v1"
    for content, status in ((b"{}", 0), (b"{ }", 1)):
        (tmp_path / "manifest.json").write_bytes(content)
        assert subprocess.run([*check["command"], check["args"][0], tmp_path]).returncode == status


@needs_helm
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"apiKeySecret": ""}, "set apiKeySecret"),
        ({"bundle": {"manifestSha256": "0" * 64}}, "either bundle.volume or bundle.remote"),
        ({"bundle": {"remote": "x"}}, "set bundle.manifestSha256"),
        ({"logFormat": "xml"}, "logFormat=xml must be text or json"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "cannot set app.kubernetes.io/name"),
    ],
)
def test_chart_error_names_missing_value(values, message):
    assert message in run_helm("template", "embed", **values).stderr


def test_dashboard_and_autoscaler_use_exported_metrics(models):
    files = (ROOT / "deploy/dashboard.json", CHART / "templates/pools.yaml")
    assert json.loads(files[0].read_bytes())["panels"]
    used_metrics = {
        name for file in files for name in re.findall(r"latechunk_\w+", file.read_text())
    }
    with urlopen(
        f"http://127.0.0.1:{models.get_server('tiny', 'int8').ports['metrics']}/metrics"
    ) as response:
        used_metrics -= {f"latechunk_gpu_memory_{kind}_bytes" for kind in ("used", "total")}
        assert used_metrics <= set(re.findall(r"^(latechunk_\w+){", response.read().decode(), re.M))
