"""From no nodes to every pod running. Consolidation is off, so these measure the first decision."""

import asyncio
from dataclasses import dataclass

from .. import Json, workloads
from ..floor import floor
from ..manifests import capped_pool, deployments_in, node_pool, replicas_in
from ..world import World, require
from .registry import SCENARIOS, Scenario, scenario

UNEVEN_BOOT_S = (30, 70)


@dataclass
class Burst:
    summary: str
    workload: list[Json]
    pool: Json
    boot_s: tuple[float, float] = (4, 8)

    async def play(self, world: World) -> None:
        world.kubelets.boot_s = self.boot_s
        world.figures["floor"] = await asyncio.to_thread(floor, self.workload, self.pool)
        await world.begin(self.workload, [self.pool])
        await world.until_running(900)
        # The bill must include any launch that is still under way.
        await asyncio.sleep(10)


BURSTS = {
    "uniform": Burst("1,000 like pods.", workloads.uniform(1000), node_pool()),
    "shapes": Burst("400 pods of eight shapes.", workloads.shapes(400), node_pool()),
    "services": Burst("1,500 pods of services.", workloads.services(1500), node_pool()),
    "services-capped": Burst("1,500 pods on nodes of up to 32 CPUs.", workloads.services(1500), capped_pool(32)),
    "services-spot": Burst(
        "1,500 pods that may run on spot.", workloads.services(1500), node_pool(capacity_types=("spot", "on-demand"))
    ),
    "topology": Burst("1,000 pods with spreads and affinities.", workloads.topology(1000), node_pool()),
    "small-services": Burst("40 services of three replicas.", workloads.small_services(40), capped_pool(16)),
    "uneven-shapes": Burst(
        "400 pods of eight shapes, on nodes that boot in 30 to 70 s.", workloads.shapes(400), node_pool(), UNEVEN_BOOT_S
    ),
    "uneven-services": Burst(
        "1,500 pods on nodes of up to 32 CPUs that boot in 30 to 70 s.",
        workloads.services(1500),
        capped_pool(32),
        UNEVEN_BOOT_S,
    ),
    "many-nodes": Burst("4,000 pods on nodes of up to 8 CPUs.", workloads.services(4000), capped_pool(8)),
    "services-10k": Burst("10,000 pods of services.", workloads.services(10000), node_pool()),
}
SCENARIOS.update({name: Scenario(burst.summary, burst.play) for name, burst in BURSTS.items()})


@scenario
async def huge_plan(world: World) -> None:
    """6,000 pods are too many to nominate. With no nominations they all run, for at most 1.25 times the floor."""
    workload, pool = workloads.services(6000), capped_pool(32)
    least = await asyncio.to_thread(floor, workload, pool)
    await world.begin(workload, [pool])
    await world.until_running(900)
    await asyncio.sleep(10)
    world.figures["times_floor"] = round(world.usd_per_hour() / least, 3)
    require(world.figures["times_floor"] <= 1.25, "the bill is over 1.25 times the floor")
    # A second round, for the pods that the scheduler has left over, is small enough to nominate.
    nominations = world.kube.controller_requests()["patch pods/status"]
    require(nominations < world.expected_pods / 4, f"{nominations} nominations were made")


@scenario
async def fleet(world: World) -> None:
    """4,000 pods arrive in ten waves for nodes of up to 8 CPUs, and two minutes of consolidation follow."""
    workload = workloads.services(4000)
    world.figures["floor"] = await asyncio.to_thread(floor, workload, capped_pool(8))
    await world.begin(workloads.DAEMONS, [capped_pool(8)])
    for start in range(10):
        wave = deployments_in(workload)[start::10]
        world.expected_pods += replicas_in(wave)
        await world.kube.apply(*wave)
        await world.until_running(300)
    await world.kube.apply(capped_pool(8, consolidate_after="0s"))
    world.figures["steady_cores"] = await world.cores_over(120)
