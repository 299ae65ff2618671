"""A controller starts in a large cluster. One real node and its pods are copied straight into etcd to make that."""

import asyncio
import dataclasses
import json
import time
import uuid

from .. import Json
from ..kube import UNWATCHED_LABEL
from ..manifests import container_of, deployment, node_pool, types
from ..world import World, require
from .registry import scenario

NODES = 2000
PODS_PER_NODE = 30
EMPTIED_NODES = 40
PODS = "/api/v1/namespaces/default/pods"


def _service() -> Json:
    """Its pods have the bulk of real ones, which a controller must read and discard."""
    service = deployment("web", PODS_PER_NODE, "260m", "512Mi", terminationGracePeriodSeconds=0)
    probe = {"httpGet": {"path": "/healthz", "port": 8080}}
    container_of(service).update(
        env=[{"name": f"SETTING_{index}", "value": f"the value of setting {index}"} for index in range(20)],
        ports=[{"name": "http", "containerPort": 8080}],
        readinessProbe=probe,
        livenessProbe=probe,
    )
    return service


async def _read(world: World, path: str) -> Json:
    found: Json = json.loads((await world.kube.call("GET", path))[1])
    return found


def _copy(item: Json, replacements: dict[str, str]) -> Json:
    text = json.dumps(item)
    for old, new in replacements.items():
        text = text.replace(old, new)
    copied: Json = json.loads(text)
    del copied["metadata"]["resourceVersion"]
    return copied


def _copy_pod(pod: Json, service: int, node: str) -> Json:
    copied = _copy(pod, {'"web': f'"web-{service}', pod["spec"]["nodeName"]: node})
    uid = str(uuid.uuid4())
    copied["metadata"] |= {"uid": uid, "name": f"web-{service}-{uid[:13]}"}
    copied["metadata"]["labels"][UNWATCHED_LABEL] = "true"
    return copied | {"apiVersion": "v1", "kind": "Pod"}


async def _multiply_first_node(world: World) -> None:
    (instance,) = world.account.live()
    (claim_name,) = world.objects["claims"]
    claim = await _read(world, f"/apis/karpenter.sh/v1/nodeclaims/{claim_name}")
    node = await _read(world, f"/api/v1/nodes/{instance.hostname}")
    pod = (await _read(world, PODS))["items"][0]
    for index in range(1, NODES):
        number = next(world.account.serial_numbers)
        tags = instance.tags | {"karpenter.sh/nodeclaim": f"default-{index}"}
        twin = dataclasses.replace(instance, id=f"i-{number:017x}", number=number, tags=tags)
        world.account.instances[twin.id] = twin
        world.kubelets.take_as_booted(twin)
        names = {instance.id: twin.id, instance.hostname: twin.hostname, claim_name: f"default-{index}"}
        names |= {item["metadata"]["uid"]: str(uuid.uuid4()) for item in (claim, node)}
        stored = {
            f"karpenter.sh/nodeclaims/default-{index}": _copy(claim, names),
            f"minions/{twin.hostname}": _copy(node, names),
        }
        # Each service has one pod on each of 30 nodes.
        for offset in range(PODS_PER_NODE):
            copied = _copy_pod(pod, (index + offset) % NODES, twin.hostname)
            stored[f"pods/default/{copied['metadata']['name']}"] = copied
        await world.kube.store_in_etcd(stored)


async def _add_unschedulable_pod(world: World) -> None:
    pod = deployment("new", 1, "4", "1Gi")["spec"]["template"]
    pod["metadata"]["name"] = "new"
    await world.kube.call("POST", PODS, pod)
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    await world.kube.call("PATCH", f"{PODS}/new/status", {"status": {"conditions": [refused]}})


async def _keep_changing_a_pod(world: World) -> None:
    """In a real cluster of this size, some pod changes every second."""
    while True:
        await world.kube.call("PATCH", f"{PODS}/new", {"metadata": {"annotations": {"changed": str(time.time())}}})
        await asyncio.sleep(1)


async def _empty_some_nodes(world: World) -> None:
    emptied = world.account.live()[1 : 1 + EMPTIED_NODES]
    for instance in emptied:
        on_node = await _read(world, f"{PODS}?resourceVersion=0&fieldSelector=spec.nodeName={instance.hostname}")
        for pod in on_node["items"]:
            await world.kube.call("DELETE", f"{PODS}/{pod['metadata']['name']}")
    # The new pod may keep one of them.
    world.figures["removed_s"] = await world.until(
        lambda: sum(bool(each.stopped) for each in world.account.instances.values()) >= EMPTIED_NODES - 1,
        120,
        "the empty nodes remain",
    )


@scenario
async def ceiling(world: World) -> None:
    """The controller starts among 2,000 full nodes and 60,000 pods, and idles. Then a pod comes, and 40 nodes empty."""
    await world.begin([_service()], [node_pool(types("m5.2xlarge"), consolidate_after="0s")])
    await world.until_running(60)
    await world.until_initialized()
    world.kill_controller()
    # The copies have no owners, and the machine needs its memory for the API server.
    world.kube.stop_program("kube-controller-manager")
    world.kube.stop_program("kube-scheduler")
    await _multiply_first_node(world)
    claims = world.objects["claims"]
    await world.until(lambda: len(claims) == len(world.objects["nodes"]) == NODES, 300, "the copies are not listed")
    await asyncio.sleep(10)

    started = time.time()
    world.start_controller()
    while not await world.running_controller().is_ready():
        require(time.time() < started + 300, "the controller is not ready after 300 s")
        await asyncio.sleep(0.2)
    world.figures["ready_s"] = round(time.time() - started, 1)
    await world.keep_running(60)
    world.figures["idle_cores"] = await world.cores_over(120)
    require(len(claims) == len(world.account.live()) == NODES, "a node was removed or added with no cause")
    await _add_unschedulable_pod(world)
    world.figures["claim_s"] = await world.until(lambda: len(claims) > NODES, 120, "the new pod has no claim")
    world.kube.background(_keep_changing_a_pod(world))
    await _empty_some_nodes(world)
