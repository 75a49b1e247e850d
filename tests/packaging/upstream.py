"""What an install of amazon-vpc-cni-k8s v1.23.1 looks like to Kubernetes, by each way to install.

Its containers run `stand_in.sh` in busybox, which does on a node what the tests need of upstream.
"""

import json
from pathlib import Path

import yaml

from ipamd.lab.kubernetes import images

WAYS = ("kubectl", "helm", "kops", "eks")
RELEASE = "aws-vpc-cni"
ROLE = {"example.com/role-arn": "arn:aws:iam::123456789012:role/cni"}
VALUES = Path(__file__).with_name("upstream-values.yaml")
PROBE = "/app/grpc-health-probe"

_SCRIPT = Path(__file__).with_name("stand_in.sh").read_text()
# One of upstream's rules, which tells `ipamctl uninstall` that our marks are no longer needed.
_MARK = """
export PATH=/usr/sbin:/sbin:/bin
set -- PREROUTING -t mangle -i eni+ -m comment --comment 'AWS, primary ENI' \\
    -j CONNMARK --restore-mark --mask 0x80
chroot /host iptables-nft -C "$@" || chroot /host iptables-nft -A "$@"
"""
_METADATA = {"name": "aws-node", "namespace": "kube-system", "labels": {"k8s-app": "aws-node"}}
_FOLDERS = {
    "cni-bin-dir": ("/opt/cni/bin", "/host"),
    "cni-net-dir": ("/etc/cni/net.d", "/host"),
    "log-dir": ("/var/log/aws-routed-eni", "/host"),
    "run-dir": ("/var/run/aws-node", ""),
}


def _container(name, script, **fields):
    run = {"command": ["sh", "-ec"], "args": [script.replace("$", "$$")]}
    return {"name": name, "image": images.BUSYBOX, "imagePullPolicy": "Never", **run, **fields}


def _from_field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def daemonset(way="kubectl", env=(), enforces_policy=False, node_selector=None, **fields):
    """`env` changes the default settings, and `fields` the daemon's container."""
    defaults = yaml.safe_load(VALUES.read_text())
    labels = {"app.kubernetes.io/name": "aws-node", "app.kubernetes.io/instance": RELEASE}
    selector = labels | {"team": "net"} if way == "helm" else {"k8s-app": "aws-node"}
    settings = defaults["env"] | dict(env)
    entries = [
        {"name": name} | ({"valueFrom": value} if isinstance(value, dict) else {"value": value})
        for name, value in settings.items()
        if value is not None
    ]
    entries += [
        _from_field("MY_NODE_NAME", "spec.nodeName"),
        _from_field("MY_POD_NAME", "metadata.name"),
    ]
    mounts = [{"name": name, "mountPath": under + path} for name, (path, under) in _FOLDERS.items()]
    probe = {"exec": {"command": [PROBE, "-addr=:50051"]}, "timeoutSeconds": 10}
    daemon = {
        "env": entries,
        "ports": [{"name": "metrics", "containerPort": 61678}],
        "readinessProbe": probe | {"periodSeconds": 1},
        "livenessProbe": probe | {"initialDelaySeconds": 60},
        "securityContext": defaults["securityContext"],
        "volumeMounts": mounts,
    }
    agent = _container("aws-eks-nodeagent", "trap exit TERM; sleep 9999 & wait")
    agent["args"] += ["agent", f"--enable-network-policy={json.dumps(enforces_policy)}"]
    volumes = {name: path for name, (path, _) in _FOLDERS.items()} | {"bpf-pin-path": "/run/bpf"}
    volumes["root"] = "/"
    init = _container(
        "aws-vpc-cni-init",
        _MARK,
        securityContext={"capabilities": {"add": ["NET_ADMIN"]}},
        volumeMounts=[{"name": "root", "mountPath": "/host", "readOnly": True}],
    )
    pod = {
        "hostNetwork": True,
        "serviceAccountName": "aws-node",
        "terminationGracePeriodSeconds": 10,
        **{key: defaults[key] for key in ("priorityClassName", "tolerations", "affinity")},
        **({"nodeSelector": node_selector} if node_selector else {}),
        "initContainers": [init],
        "containers": [_container("aws-node", _SCRIPT, **daemon | fields), agent],
        "volumes": [
            {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
            for name, path in volumes.items()
        ],
    }
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 2}}
    spec = {
        "selector": {"matchLabels": selector},
        "updateStrategy": {"type": "OnDelete"} if way == "kops" else rolling,
        "template": {
            "metadata": {"labels": labels | selector | {"k8s-app": "aws-node"}},
            "spec": pod,
        },
    }
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": _METADATA, "spec": spec}


def manifest(way="kubectl", **options):
    rbac = "rbac.authorization.k8s.io"
    rule = {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["get", "list", "watch"]}
    account = {"kind": "ServiceAccount", "name": "aws-node", "namespace": "kube-system"}
    named = {"apiVersion": f"{rbac}/v1", "metadata": {"name": "aws-node"}}
    return "\n".join(
        f"---\n{json.dumps(each)}"
        for each in [
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": _METADATA | {"annotations": ROLE},
            },
            named | {"kind": "ClusterRole", "rules": [rule]},
            named
            | {
                "kind": "ClusterRoleBinding",
                "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "aws-node"},
                "subjects": [account],
            },
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": _METADATA | {"name": "amazon-vpc-cni"},
                "data": {"enable-windows-ipam": "true", "branch-eni-cooldown": "90"},
            },
            daemonset(way, **options),
        ]
    )


def install(cluster, way, folder, **options):
    """`cluster` has `kubectl` and `helm`. kops and EKS apply on the server, under their names."""
    text = manifest(way, **options)
    if way == "helm":
        (folder / "templates").mkdir(parents=True, exist_ok=True)
        (folder / "Chart.yaml").write_text(f"{{apiVersion: v2, name: {RELEASE}, version: 1.23.1}}")
        (folder / "templates/all.yaml").write_text(text)
        cluster.helm("install", RELEASE, str(folder))
    else:
        how = () if way == "kubectl" else ("--server-side", f"--field-manager={way}")
        cluster.kubectl("apply", *how, "-f-", input=text)


def remove_both(cluster):
    """Removes the objects of either plugin, and Helm's records."""
    system = ("--namespace=kube-system", "delete", "--ignore-not-found", "--wait=false")
    cluster.kubectl(*system, "secrets", "-lowner=helm")
    kinds = "daemonsets,jobs,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    cluster.kubectl(*system, kinds, "-lapp.kubernetes.io/part-of=routed-eni")
    kinds = ("daemonset", "serviceaccount", "clusterrole", "clusterrolebinding")
    cluster.kubectl(*system, *(f"{kind}/aws-node" for kind in kinds), "configmap/amazon-vpc-cni")
