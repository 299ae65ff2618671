"""Users change their pools and classes, remove them, or swap the controller. Each docstring gives the right result."""

import email

from .. import Json, workloads
from ..kube import is_true
from ..manifests import (
    ZONE,
    deployment,
    disruption_budget,
    node_class,
    node_pool,
    one_per_node,
    requirement,
    spread,
    types,
)
from ..world import World, require
from .registry import quick_scenario, scenario


async def _until_rolled(world: World, fewest_pods: dict[str, int], seconds: float) -> None:
    """Waits until all nodes are replaced. Each app must keep its fewest pods running throughout."""
    old = world.account.live()

    def is_rolled() -> bool:
        for app, fewest in fewest_pods.items():
            require(len(world.running(app)) >= fewest, f"the PodDisruptionBudget of {app} was broken")
        return all(instance.stopped for instance in old) and world.is_settled()

    world.figures["rolled_s"] = await world.until(is_rolled, seconds, "old nodes remain")


@scenario
async def new_image(world: World) -> None:
    """The class names a newer image. Ten nodes roll, and a PodDisruptionBudget of one pod holds throughout."""
    await world.begin([one_per_node(10), disruption_budget("web", 1)])
    await world.until_running(60)
    await world.until_initialized()
    world.kubelets.pod_start_s = 2
    world.aws.ssm.release += 1
    await world.kube.merge("ec2nodeclass", "default", {"spec": {"amiSelectorTerms": [{"alias": "al2023@v20260101"}]}})
    await _until_rolled(world, {"web": 9}, 600)


@scenario
async def big_drift(world: World) -> None:
    """100 full nodes drift under a budget of 20% and four PodDisruptionBudgets. All are replaced in five minutes."""

    def pool(release: str) -> Json:
        return node_pool(types("m5.large"), labels={"release": release}, budget="20%")

    apps = [f"web-{index}" for index in range(4)]
    workload = [deployment(app, 25, "1500m") for app in apps] + [disruption_budget(app, 5) for app in apps]
    await world.begin(workload, [pool("1")])
    await world.until_running(120)
    await world.until_initialized()
    world.kubelets.pod_start_s = 1
    await world.kube.apply(pool("2"))
    await _until_rolled(world, dict.fromkeys(apps, 20), 300)


@scenario
async def surge_spread(world: World) -> None:
    """Two replicas ask for surge under a hard spread by zone, and one node is deleted. They end in two zones."""
    web = deployment("web", 2, "200m", "128Mi", **spread("web", ZONE))
    web["spec"]["template"]["metadata"]["annotations"] = {"joiner.dev/surge": "true"}
    await world.begin([web], [node_pool(types("m5.large"), requirement(ZONE, "us-east-1a", "us-east-1b"))])
    await world.until_running(60)
    await world.until_initialized()
    doomed = world.account.live()[0]
    await world.kube.kubectl("delete", "node", doomed.hostname, "--wait=false")
    await world.until(lambda: doomed.stopped and world.is_settled(), 90, "the drain did not end")
    require(world.exposure()["in_one_zone"] == 0, "both replicas are in one zone")


@quick_scenario
async def teardown(world: World) -> None:
    """The NodePool and the EC2NodeClass are deleted. Nothing is left, in the cluster or in the account."""
    await world.begin([*workloads.DAEMONS, one_per_node(5)])
    await world.until_running(60)
    await world.kube.kubectl("delete", "nodepool/default", "ec2nodeclass/default", "--wait=false")
    stores = [world.objects[kind] for kind in ("claims", "nodes", "classes")]
    stores += [world.account.templates, world.aws.iam.profiles]
    world.figures["removed_s"] = await world.until(
        lambda: not world.account.live() and not any(stores), 120, "things remain"
    )


@scenario
async def swap(world: World) -> None:
    """The peer builds the cluster, the controller adds to it, and the peer returns. No node goes. It needs --peer."""
    peer = world.settings.peer
    require(peer, "this scenario needs --peer")
    await world.begin([*workloads.DAEMONS, one_per_node(4)], command=peer)
    await world.until_running(60)
    for command, pods in ((world.settings.command, 8), (peer, 10)):
        await world.until_initialized()
        world.kill_controller()
        world.start_controller(command)
        world.expected_pods = pods
        await world.kube.apply(one_per_node(pods))
        await world.until_running(90)
        await world.stays(
            lambda: len(world.account.instances) == len(world.account.live()) == world.expected_pods,
            45,
            "a node was replaced or doubled",
        )
        require(not any(is_true(claim, "Drifted") for claim in world.objects["claims"].values()), "a claim has drifted")


@scenario
async def take_over(world: World) -> None:
    """The peer dies amid a drain and a launch. The controller ends both, and no other node goes. It needs --peer."""
    require(world.settings.peer, "this scenario needs --peer")
    pool = node_pool(types("m5.large", "m5.xlarge"))
    web = [one_per_node(4), disruption_budget("web", 0)]
    await world.begin([*workloads.DAEMONS, *web], [pool], command=world.settings.peer)
    await world.until_running(60)
    await world.until_initialized()
    doomed = world.account.live()[0]
    await world.kube.kubectl("delete", "node", doomed.hostname, "--wait=false")
    await world.until(lambda: world.objects["nodes"][doomed.hostname]["spec"].get("taints"), 30, "no drain has begun")

    # Pods of two sizes need several nodes, which Joiner holds until it has steered the pods to them.
    world.kubelets.boot_s = (10, 20)
    await world.kube.apply(deployment("large", 4, "3", "2Gi"), deployment("small", 4, "500m", "6Gi"))
    world.expected_pods += 8
    await world.until(lambda: len(world.objects["nodes"]) > 4, 60, "no node has joined for the new pods")
    world.kill_controller()
    inherited = [instance for instance in world.account.live() if instance is not doomed]
    world.start_controller()
    await world.kube.apply(disruption_budget("web", 1))
    await world.until(lambda: doomed.stopped and world.is_settled(), 120, "the drain or the launch did not end")
    await world.stays(lambda: not any(each.stopped for each in inherited), 45, "an inherited node was removed")
    require(not world.orphans(), "an instance has no claim")
    require(not any(is_true(claim, "Drifted") for claim in world.objects["claims"].values()), "a claim has drifted")
    specs = [node["spec"] for node in world.objects["nodes"].values()]
    require(not any(spec.get("taints") or spec.get("unschedulable") for spec in specs), "a taint or cordon is left")


@scenario
async def user_script(world: World) -> None:
    """A user's script reaches the node byte for byte, whatever its letters and though a line holds the boundary."""
    script = "#!/bin/bash\necho 'café ✓' >/etc/motd\nsed -i 's/^--//' /etc/flags\necho done\n"
    head = 'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="//"\n\n'
    user_data = f'{head}--//\nContent-Type: text/x-shellscript; charset="us-ascii"\n\n{script}\n--//--\n'
    await world.kube.apply(node_class(userData=user_data))
    await world.begin([deployment("web", 1)])
    await world.until_running(60)
    parts = email.message_from_bytes(world.account.live()[0].user_data.encode()).walk()
    scripts = [part.get_payload(decode=True) for part in parts if part.get_content_type() == "text/x-shellscript"]
    is_whole = any(isinstance(each, bytes) and script.encode() in each for each in scripts)
    require(is_whole, f"the script came out as {scripts}")


async def _launches_after_patch(world: World, kind: str, patch: Json) -> None:
    await world.begin([deployment("web", 2, "1500m", "128Mi")], [node_pool(types("m5.large"))])
    await world.until_running(120)
    await world.kube.merge(kind, "default", patch)
    world.kill_controller()
    world.start_controller()
    await world.kube.apply(deployment("more", 2, "1500m", "128Mi"))
    await world.until(lambda: len(world.running("more")) == 2, 45, "new pods have no node")


@scenario
async def unhealthy_budget(world: World) -> None:
    """A budget has Karpenter 1.15's reason Unhealthy, and the pool still launches after a restart."""
    budgets = [{"nodes": "10%"}, {"nodes": "1", "reasons": ["Unhealthy"]}]
    await _launches_after_patch(world, "nodepool", {"spec": {"disruption": {"budgets": budgets}}})


@scenario
async def cel_max_pods(world: World) -> None:
    """maxPods is an expression, as in Karpenter 1.15, and the class still launches after a restart."""
    world.variables["AWS_FEATURE_GATES"] = "NodeClassCEL=true"
    await _launches_after_patch(world, "ec2nodeclass", {"spec": {"kubelet": {"maxPods": "min(110, vcpus * 10)"}}})


@scenario
async def open_kubelet(world: World) -> None:
    """Any field of the kubelet's configuration reaches the node, as in Karpenter 1.15."""
    await world.kube.apply(node_class(kubelet={"registryPullQPS": 17, "maxPods": 40}))
    await world.begin([deployment("web", 1)])
    await world.until_running(120)
    require("registryPullQPS" in world.account.live()[0].user_data, "registryPullQPS is not in the user data")
