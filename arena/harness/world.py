"""One run's cluster, cloud and controller, and the figures that are read from them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import Json, access, manifests
from .aws import catalog
from .aws.account import Instance
from .aws.server import Aws
from .controller import Controller, environment
from .kube import Kube, free_port, is_true, label
from .kubelets import Kubelets
from .machines import quantity

# A condition's answer counts by its truth, so a list that has items will do.
Condition = Callable[[], object]


class Failed(Exception):
    """The controller did not do what the scenario asks."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


@dataclass
class Settings:
    command: str
    crds: Path
    # This is the command of the other controller, for the scenarios that swap two.
    peer: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    has_stock_role: bool = False
    trace: Path | None = None


class World:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.kube = Kube(folder)
        self.objects = self.kube.objects
        self.aws = Aws()
        self.account = self.aws.account
        self.faults = self.account.faults
        self.kubelets = Kubelets(self.kube, self.account)
        self.controller: Controller | None = None
        # The scenario's own variables for the controller give way to the user's.
        self.variables: dict[str, str] = {}
        self.figures: Json = {}
        self.expected_pods = 0
        # The times in the figures count from here.
        self.began = time.time()
        self._aws_port = free_port()

    async def open(self) -> None:
        await self.kube.start(self.settings.crds)
        await self.aws.start(self._aws_port, self.kube.url, (self.folder / "ca.crt").read_bytes())
        self.kubelets.start()
        self.point_controller_at(self.kube.url)
        await self.grant_access()
        await self.kube.apply(manifests.node_class(), manifests.dns_service())

    async def close(self) -> None:
        self.kill_controller()
        await self.kube.stop()
        await self.aws.stop()

    def point_controller_at(self, server: str) -> None:
        self.kube.write_kubeconfig("controller.kubeconfig", {"tokenFile": str(self.folder / "token")}, server)

    async def grant_access(self) -> None:
        await self.kube.apply(*access.account_and_roles(self.settings.has_stock_role))
        token = await self.kube.kubectl("-n", "kube-system", "create", "token", "controller", "--duration=12h")
        (self.folder / "token").write_text(token.strip())

    def start_controller(self, command: str | None = None) -> None:
        variables = environment(self.folder, self._aws_port) | self.variables | self.settings.variables
        self.controller = Controller(command or self.settings.command, variables, self.folder / "controller.log")

    def kill_controller(self) -> None:
        if self.controller:
            self.controller.kill()
        self.controller = None

    def running_controller(self) -> Controller:
        if not self.controller or not self.controller.is_running():
            raise Failed("the controller exited")
        return self.controller

    async def begin(self, workload: list[Json], pools: list[Json] | None = None, command: str | None = None) -> None:
        """Makes every pod pending, starts the controller, and starts the clock by adding the NodePools."""
        await self.kube.apply(*workload)
        self.expected_pods = manifests.replicas_in(workload)
        await self.until(lambda: len(self.pods()) >= self.expected_pods, 300, "the pods were not created")
        await self.until(self._has_scheduler_tried_all, 300, "the scheduler did not try every pod")
        classes = self.objects["classes"]
        # With no pods to wait for, the watch may not have delivered the class yet.
        await self.until(lambda: "default" in classes, 90, "the class was not created")
        self.start_controller(command)
        self.figures["ready_s"] = await self.until(lambda: is_true(classes["default"], "Ready"), 90, "no Ready class")
        # Prices load in the background.
        await asyncio.sleep(5)
        self.restart_clock()
        await self.kube.apply(*(pools or [manifests.node_pool()]))

    def restart_clock(self) -> None:
        self.began = time.time()

    def _has_scheduler_tried_all(self) -> bool:
        return all(pod["status"].get("conditions") for pod in self.pods())

    def pods(self) -> list[Json]:
        """The pods that no DaemonSet owns, and that are not being deleted."""
        pods = self.objects["pods"].values()
        return [pod for pod in pods if not label(pod, "daemon") and not pod["metadata"].get("deletionTimestamp")]

    def running(self, app: str | None = None) -> list[Json]:
        alive = {instance.hostname for instance in self.account.live()}
        started = [pod for pod in self.pods() if pod["status"].get("phase") == "Running"]
        return [pod for pod in started if pod["spec"]["nodeName"] in alive and app in (None, label(pod, "app"))]

    def is_settled(self) -> bool:
        return len(self.running()) == len(self.pods()) == self.expected_pods

    def usd_per_hour(self) -> float:
        return round(sum(instance.price for instance in self.account.live()), 4)

    def exposure(self) -> dict[str, float]:
        """Of the services that run two or more pods, the share that one node or one zone holds whole."""
        zones = {instance.hostname: instance.zone for instance in self.account.live()}
        nodes_by_app = defaultdict(list)
        for pod in self.running():
            nodes_by_app[label(pod, "app")].append(pod["spec"]["nodeName"])
        services = [nodes for app, nodes in nodes_by_app.items() if app and len(nodes) > 1]
        if not services:
            return {}
        on_one_node = sum(len(set(nodes)) == 1 for nodes in services)
        in_one_zone = sum(len({zones[node] for node in nodes}) == 1 for nodes in services)
        return {
            "on_one_node": round(on_one_node / len(services), 2),
            "in_one_zone": round(in_one_zone / len(services), 2),
        }

    def orphans(self) -> list[Instance]:
        """The live instances that no NodeClaim records."""
        claims = self.objects["claims"].values()
        recorded = {claim.get("status", {}).get("providerID", "").rpartition("/")[2] for claim in claims}
        return [instance for instance in self.account.live() if instance.id not in recorded]

    async def until(self, condition: Condition, seconds: float, complaint: str) -> float:
        """Returns the seconds waited."""
        started = time.time()
        while not condition():
            require(not self.controller or self.controller.is_running(), "the controller exited")
            require(time.time() - started < seconds, f"{complaint} after {seconds} s")
            # Conditions look at every pod, and must leave the cores to the control plane.
            await asyncio.sleep(0.1 + len(self.objects["pods"]) / 20000)
        return round(time.time() - started, 1)

    async def until_running(self, seconds: float) -> None:
        try:
            await self.until(self.is_settled, seconds, "pods still not running")
        finally:
            self.figures["pods"] = f"{len(self.running())}/{self.expected_pods}"
        self.figures["running_s"] = round(time.time() - self.began, 1)

    async def until_initialized(self, seconds: float = 60) -> None:
        claims = self.objects["claims"].values()
        await self.until(
            lambda: all(is_true(each, "Initialized") for each in claims), seconds, "claims not Initialized"
        )

    async def stays(self, condition: Condition, seconds: float, complaint: str) -> None:
        deadline = time.time() + seconds
        while time.time() < deadline:
            self.running_controller()
            require(condition(), complaint)
            await asyncio.sleep(0.2)

    async def keep_running(self, seconds: float) -> None:
        """Waits, and fails only if the controller exits."""
        await self.stays(lambda: True, seconds, "")

    async def cores_over(self, seconds: float) -> float:
        before = self.running_controller().cpu_s()
        await self.keep_running(seconds)
        return round((self.running_controller().cpu_s() - before) / seconds, 3)

    def report(self) -> Json:
        launches = [instance.launched - self.began for instance in self.account.instances.values()]
        containers = [container for pod in self.running() for container in pod["spec"]["containers"]]
        requested = sum(quantity(each["resources"].get("requests", {}).get("cpu", 0)) for each in containers)
        cpus = sum(catalog.cpus(instance.type) for instance in self.account.live())
        requests = self.kube.controller_requests()
        found: Json = {
            "usd_per_hour": self.usd_per_hour(),
            "nodes": len(self.account.live()),
            "launched": len(launches),
            "cpu_requested": round(requested / max(cpus, 1), 2),
            "first_launch_s": round(min(launches, default=0), 1),
            "last_launch_s": round(max(launches, default=0), 1),
            "kube_requests": requests.total(),
            "commonest_kube_requests": dict(requests.most_common(5)),
            "aws_calls": self.aws.calls.total(),
            "aws_errors": dict(self.aws.errors),
        }
        if self.kubelets.boot_failures:
            found["boot_failure"] = self.kubelets.boot_failures[0]
        if self.controller and self.controller.is_running():
            found |= {"cpu_s": round(self.controller.cpu_s(), 1), "peak_mib": self.controller.peak_mib()}
        return self.exposure() | self.figures | found
