"""Runs a rendered pod with `podman kube play`, and does for it what only a kubelet would.

Podman reads the containers: their images, commands, environments, security contexts and mounts.
It knows neither projected volumes, `subPath` nor `fsGroup`, so the volumes are laid out here.
"""

import base64
import copy
import functools
import json
import os
import secrets
import shutil
import stat
from datetime import datetime

import yaml

from tests.pod.node import NODE, Limits, as_account, outside, podman
from tests.support.processes import attempt
from tests.support.servers import HOST, free_port

NETWORK = f"slirp4netns:allow_host_loopback=true,outbound_addr={HOST},enable_ipv6=false"
LOOPBACK_OF_THE_NODE = "10.0.2.2"  # Inside each pod's own network, as slirp4netns has it.
DEFAULT_GRACE_SECONDS = 30
SHARED_WITH_THE_GROUP = stat.S_IRWXG | stat.S_ISGID


class Kubelet:
    """Claims are folders of `directory`, and all that the next pod finds again."""

    def __init__(self, directory):
        self.directory = directory
        self.objects = {"Secret": {}, "ConfigMap": {}}
        self.pods = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.pods[:]:
            print(f"--- end of {pod.name}", *(pod.log(name)[-3000:] for name in pod.containers))
            pod.delete()

    def apply(self, objects):
        """Keep the Secrets and ConfigMaps among what Helm has rendered."""
        for each in (each for each in objects if each["kind"] in self.objects):
            data = each.get("data") or {}
            if each["kind"] == "Secret":
                data = {key: base64.b64decode(text or "").decode() for key, text in data.items()}
            self.put(each["kind"], each["metadata"]["name"], data)

    def put(self, kind, name, data):
        """A running pod's files change with it, and its environment does not."""
        self.objects[kind][name] = data
        for pod in self.pods:
            pod.project()

    def claim(self, name):
        """A new one is as a disk that has just been formatted."""
        path = self.directory / name
        if not path.exists():
            for folder, mode in ((path, 0o755), (path / "lost+found", 0o700)):
                folder.mkdir(mode)
                os.chown(folder, outside(0), outside(0))
        return path

    def start(self, template):
        pod = Pod(self, template["spec"])
        self.pods.append(pod)
        pod.start()
        return pod


class Pod:
    def __init__(self, kubelet, spec):
        self.name = f"pod-{secrets.token_hex(4)}"
        self.spec = spec
        self.containers = {each["name"]: each for each in spec["containers"]}
        declared = (port for each in spec["containers"] for port in each.get("ports", ()))
        self.ports = {port["name"]: free_port() for port in declared}
        self.limits = {}
        self._last_logs = {}
        self._kubelet = kubelet
        self._context = spec.get("securityContext", {})
        self._directory = kubelet.directory / self.name
        self._directory.mkdir()
        self._volumes = {each["name"]: self._make(each) for each in spec["volumes"]}

    def start(self):
        self.project()
        self._play()
        podman("start", json.loads(podman("pod", "inspect", self.name))["InfraContainerID"])
        for name in (each["name"] for each in self.spec.get("initContainers", ())):
            podman("start", "--attach", self._id(name))
            podman("rm", "--force", "--time=0", self._id(name))  # Podman would restart it.
        for name, container in self.containers.items():
            limits = container.get("resources", {}).get("limits", {})
            self.limits[name] = Limits(self._id(name), limits)
            podman("start", self._id(name), preexec_fn=self.limits[name].join)

    def delete(self):
        """SIGTERM, and SIGKILL after the grace period. The exit codes, by container."""
        grace = self.spec.get("terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS)
        try:
            podman("stop", "--time", grace, *map(self._id, self.containers))
            self._last_logs = {name: self.log(name) for name in self.containers}
            return {name: self._inspect(name)["State"]["ExitCode"] for name in self.containers}
        finally:
            self._kubelet.pods.remove(self)
            podman("pod", "rm", "--force", "--ignore", "--time=0", self.name)
            for limits in self.limits.values():
                limits.remove()

    def url(self, port):
        """A request to it arrives at the pod's own address, and not on its loopback."""
        return f"http://{HOST}:{self.ports[port]}"

    def has_stayed_up(self):
        found = map(self._inspect, self.containers)
        return all(each["State"]["Running"] and not each["RestartCount"] for each in found)

    def log(self, container):
        if container in self._last_logs:
            return self._last_logs[container]
        done = attempt(*as_account("podman", "logs", self._id(container)))
        return done.stdout + done.stderr

    def exec_line(self, container, *command, options=()):
        """Start it with `limits[container].join`, as `kubectl exec` shares the limits."""
        return as_account("podman", "exec", *options, self._id(container), *command)

    def exec(self, container, *command):
        return attempt(*self.exec_line(container, *command), preexec_fn=self.limits[container].join)

    def project(self):
        """All of a volume's files change at once, behind links, as they do on Kubernetes."""
        for volume in self.spec["volumes"]:
            if not (projected := _as_projected(volume)):
                continue
            path = self._volumes[volume["name"]]
            before = list(path.glob("..2*"))
            data = path / f"..{datetime.now():%Y_%m_%d_%H_%M_%S.%f}"
            data.mkdir()
            for name, text in self._files(projected["sources"]):
                (data / name).write_text(text)
                (data / name).chmod(projected.get("defaultMode", 0o644))
                os.chown(data / name, outside(0), outside(self._context.get("fsGroup", 0)))
            (path / "..new").symlink_to(data.name)
            (path / "..new").replace(path / "..data")
            for file in data.iterdir():
                if not (path / file.name).is_symlink():
                    (path / file.name).symlink_to(f"..data/{file.name}")
            for old in before:
                shutil.rmtree(old)

    def _files(self, sources):
        for source in sources:
            [(kind, reference)] = source.items()
            if kind == "downwardAPI":
                yield from ((item["path"], self.name) for item in reference["items"])
                continue
            data = self._kubelet.objects[kind[0].upper() + kind[1:]].get(reference["name"])
            assert data is not None or reference.get("optional"), f"the pod waits for {reference}"
            paths = {item["key"]: item["path"] for item in reference.get("items", ())}
            for key, text in (data or {}).items():
                if key in paths or not paths:
                    yield paths.get(key, key), text

    def _make(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            path = self._kubelet.claim(claim["claimName"])
        else:
            path = self._directory / volume["name"]
            path.mkdir()
            path.chmod(0o777 if "emptyDir" in volume else 0o755)
            os.chown(path, outside(0), outside(0))
        if "fsGroup" in self._context and not _as_projected(volume):
            self._give_to_the_group(path)
        return path

    def _give_to_the_group(self, volume):
        group, root = outside(self._context["fsGroup"]), volume.stat()
        is_as_wanted = root.st_mode & SHARED_WITH_THE_GROUP == SHARED_WITH_THE_GROUP
        may_skip = self._context.get("fsGroupChangePolicy") == "OnRootMismatch"
        if not (may_skip and is_as_wanted and root.st_gid == group):
            for path in (volume, *volume.rglob("*")):
                os.chown(path, -1, group)
                path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))

    def _play(self):
        """Podman 4.3 takes variables only from Secrets that are in its own store."""
        for name, data in self._kubelet.objects["Secret"].items():
            encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
            podman("secret", "create", name, "-", input=json.dumps(encoded))
        config_maps = [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
            for name, data in self._kubelet.objects["ConfigMap"].items()
        ]
        manifest = yaml.safe_dump_all([*config_maps, self._for_podman()])
        try:
            podman("kube", "play", "--start=false", "--network", NETWORK, "-", input=manifest)
        finally:
            podman("secret", "rm", "--all")

    def _for_podman(self):
        spec, paths = copy.deepcopy(self.spec), {}
        spec["hostAliases"] = [{"ip": LOOPBACK_OF_THE_NODE, "hostnames": [NODE]}]
        if "fsGroup" in self._context:
            spec["securityContext"]["supplementalGroups"] = [self._context["fsGroup"]]
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            # Podman would run these with curl, inside the container.
            container.pop("livenessProbe", None)
            container.pop("resources", None)
            for port in container.get("ports", ()):
                port |= {"hostIP": HOST, "hostPort": self.ports[port["name"]]}
            for mount in container["volumeMounts"]:
                path = self._volumes[mount["name"]]
                if part := mount.pop("subPath", None):
                    mount["name"] += f"-{len(paths)}"
                    path = (path / part).resolve()
                    if not path.exists():
                        path.mkdir()
                paths[mount["name"]] = path
            # Podman would give an arbitrary UID a name, which containerd does not.
            users = f"{container['name']}-users"
            paths[users] = self._directory / users
            paths[users].write_text(_users_of(container["image"]))
            container["volumeMounts"].append({"name": users, "mountPath": "/etc/passwd"})
        spec["volumes"] = [{"name": n, "hostPath": {"path": str(p)}} for n, p in paths.items()]
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}, "spec": spec}

    def _id(self, container):
        return f"{self.name}-{container}"

    def _inspect(self, container):
        return json.loads(podman("container", "inspect", self._id(container)))[0]


@functools.cache
def _users_of(image):
    options = ("--rm", "--network=none", "--user=0", "--entrypoint=cat")
    return podman("run", *options, image, "/etc/passwd")


def _as_projected(volume):
    if source := volume.get("configMap"):
        return {"sources": [{"configMap": source}]}
    if source := volume.get("secret"):
        return {"sources": [{"secret": source | {"name": source["secretName"]}}]}
    return volume.get("projected")
