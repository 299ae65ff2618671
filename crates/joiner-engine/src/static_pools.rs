//! Pools with `replicas`, which keep that many nodes whatever the pods need.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, Quantity, Requirement, keys, parse_duration};
use joiner_model::{
    CapacityType, HostPort, Key, Kind, PlannedNode, Pod, Resources, SchedulingSpec, Snapshot, Toleration,
};

use crate::agenda::{Task, seconds};
use crate::cluster::is_draft;
use crate::disruption::disruption_cost;
use crate::{Engine, Report};

/// A larger shortfall is made up in several steps, so that the loop is not held up.
const MAX_AT_ONCE: usize = 200;

/// New nodes for a static pool. The snapshot has only that pool.
#[derive(Default)]
pub struct StaticPlan {
    pub snapshot: Snapshot,
    pub nodes: Vec<PlannedNode>,
    /// Why there are fewer than were wanted.
    pub obstacle: Option<String>,
}

/// The zone that a claim is in, or is bound for.
fn zone_of(claim: &NodeClaim) -> &str {
    let asked = || claim.spec.requirements.iter().find(|test| test.key == keys::ZONE && test.values.len() == 1);
    claim.metadata.label(keys::ZONE).or_else(|| Some(&asked()?.values[0])).unwrap_or_default()
}

/// A pod that needs nothing but a node of its own, by preference in this zone.
fn placeholder(zone: &str) -> Arc<Pod> {
    let spec = SchedulingSpec {
        tolerations: vec![Toleration { operator: "Exists".into(), ..Toleration::default() }],
        ports: vec![HostPort { protocol: String::new(), port: 0, ip: String::new() }],
        preferred_nodes: vec![(1, vec![Requirement::equals(keys::ZONE, zone)])],
        requests: Resources::from(&[("pods".into(), Quantity::from_units(1))].into()),
        ..SchedulingSpec::default()
    };
    Arc::new(Pod { spec: Arc::new(spec), ..Pod::default() })
}

impl Engine {
    /// How many nodes the pool should have, if it is static and that feature is on.
    pub(crate) fn replicas(&self, pool: &NodePool) -> Option<usize> {
        let is_on = self.settings.features.static_pools && !pool.metadata.is_deleting();
        usize::try_from(pool.spec.replicas.filter(|_| is_on)?).ok()
    }

    pub(crate) fn staying_claims(&self, pool: &NodePool) -> Vec<Arc<NodeClaim>> {
        self.cluster.claims_in(&pool.metadata.name).filter(|claim| self.is_staying(claim)).cloned().collect()
    }

    pub(crate) fn resize_static_pool(&mut self, pool: &NodePool) {
        let Some(replicas) = self.replicas(pool) else { return };
        for claim in self.surplus(pool).iter().filter(|claim| !is_draft(claim)) {
            if self.doubt_about(claim).is_some() {
                continue;
            }
            let report =
                Report::info("deleting surplus nodeclaim").detail(format!("its NodePool has {replicas} replicas"));
            self.give_up(claim, "deprovisioned", report);
        }
        let (have, key) = (self.staying_claims(pool).len(), Key::from(&pool.metadata));
        if have < replicas {
            let plan = self.plan_static(pool, (replicas - have).min(MAX_AT_ONCE), None);
            plan.nodes.iter().for_each(|node| drop(self.draft_claim(&plan.snapshot, node, "provisioned")));
            if let Some(obstacle) = plan.obstacle {
                let report = Report::error("static pool is short of nodes").about(Kind::NodePool, &pool.metadata);
                self.remind(report.event("ReplicasMissing").detail(obstacle));
            }
        }
        if have != replicas {
            self.agenda.at(self.now + seconds(5), Task::Pool(key));
        }
    }

    /// Plans each node for the zone that has the fewest. `replaced` does not count there, nor against the caps.
    pub(crate) fn plan_static(&mut self, pool: &NodePool, wanted: usize, replaced: Option<&NodeClaim>) -> StaticPlan {
        let mut caps = self.cap_headroom();
        for footprint in replaced.map(|claim| self.footprint(claim)).iter() {
            caps.iter_mut().for_each(|(name, left)| *left += footprint.charge(name));
        }
        let Some(mut usable) = self.solver_pool(pool, &caps) else { return StaticPlan::default() };
        // Here `limits.nodes` counts the nodes that are leaving too.
        let leaving = self.cluster.claims_in(&pool.metadata.name).filter(|claim| !self.is_staying(claim)).count();
        usable.headroom.iter_mut().filter(|(name, _)| name == "nodes").for_each(|(_, left)| *left -= leaving as i64);

        let catalog = usable.catalog.clone();
        let open: BTreeSet<usize> = usable.available.ones().map(|id| catalog.offerings[id].zone).collect();
        let mut zones: BTreeMap<&str, usize> = open.into_iter().map(|zone| (&*catalog.zones[zone].name, 0)).collect();
        for claim in self
            .staying_claims(pool)
            .iter()
            .filter(|claim| replaced.is_none_or(|old| old.metadata.name != claim.metadata.name))
        {
            zones.get_mut(zone_of(claim)).into_iter().for_each(|count| *count += 1);
        }
        let placeholders: BTreeMap<&str, Arc<Pod>> = zones.keys().map(|zone| (*zone, placeholder(zone))).collect();
        let next = |_| match zones.iter_mut().min_by_key(|(_, count)| **count) {
            Some((zone, count)) => {
                *count += 1;
                placeholders[zone].clone()
            }
            None => placeholder(""),
        };
        let is_bound = !caps.is_empty() || usable.mix.is_some() || self.pool_options(&usable.name).replaces_for_daemons;
        let snapshot = Snapshot {
            pods: (0..wanted).map(next).collect(),
            pools: vec![usable],
            min_priority: None,
            ..self.setting()
        };
        let plan = joiner_solver::solve(
            &snapshot,
            joiner_solver::Options { respect_preferences: true, ..self.settings.solver },
        );
        let mut nodes = plan.nodes;
        for node in &mut nodes {
            (node.pods, node.requests) = (Vec::new(), Resources::default());
            // As with Karpenter, the type is left to the launch, unless something depends on it.
            if !is_bound
                && node.commitment.is_none()
                && catalog.offerings[node.offering].capacity_type != CapacityType::Reserved
            {
                let is_narrowed = |test: &Requirement| [keys::INSTANCE_TYPE, keys::CAPACITY_TYPE].contains(&&*test.key);
                node.requirements.retain(|test| !is_narrowed(test));
                node.requirements
                    .extend(snapshot.pools[0].requirements.iter().filter(|test| is_narrowed(test)).cloned());
            }
        }
        StaticPlan {
            snapshot,
            nodes,
            obstacle: plan.refusals.first().map(|refusal| refusal.to_string().replace("the pod", "its DaemonSets")),
        }
    }

    /// The claims above the pool's replicas: unlaunched ones first, then empty ones, and protected ones last. Among
    /// equals, the zone with the most nodes gives up the one that is cheapest to disrupt.
    pub(crate) fn surplus(&self, pool: &NodePool) -> Vec<Arc<NodeClaim>> {
        let claims = self.staying_claims(pool);
        let excess = claims.len().saturating_sub(self.replicas(pool).unwrap_or(usize::MAX));
        let mut zones: BTreeMap<&str, usize> = BTreeMap::new();
        let mut ranked: Vec<((u8, u64), &Arc<NodeClaim>)> = Vec::new();
        for claim in claims.iter().filter(|_| excess > 0) {
            *zones.entry(zone_of(claim)).or_default() += 1;
            ranked.push((self.reluctance(claim), claim));
        }
        let next = |_| {
            let rank = |(at, ((tier, cost), claim)): (usize, &((u8, u64), &Arc<NodeClaim>))| {
                (*tier, Reverse(zones[zone_of(claim)]), *cost, at)
            };
            let (_, claim) = ranked.remove(ranked.iter().enumerate().map(rank).min()?.3);
            *zones.get_mut(zone_of(claim))? -= 1;
            Some(claim.clone())
        };
        (0..excess).filter_map(next).collect()
    }

    fn reluctance(&self, claim: &NodeClaim) -> (u8, u64) {
        let pods = || self.cluster.pods_on(&claim.status.node_name);
        let is_marked = self
            .cluster
            .node_of(claim)
            .is_some_and(|node| node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true"));
        let tier = match claim.is_launched() {
            false => 0,
            true if is_marked || pods().any(|pod| pod.is_active() && pod.is_protected(self.now)) => 3,
            true => 1 + u8::from(pods().any(|pod| pod.is_reschedulable())),
        };
        let lifetime = claim.spec.expire_after.as_deref().and_then(parse_duration);
        let spent =
            lifetime.map_or(0.0, |span| self.now.since(claim.metadata.created()).div_duration_f64(span).min(1.0));
        (tier, (disruption_cost(pods()) * (1.0 - spent) * 1e6) as u64)
    }
}
