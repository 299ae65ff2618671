//! Says which nodes a pool with `replicas` should gain or lose. `controllers::static_pools` acts on that, and
//! disruption plans its replacements here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, Quantity, Requirement, keys, parse_duration};
use joiner_model::{CapacityType, HostPort, PlannedNode, Pod, Pool, Resources, SchedulingSpec, Snapshot, Toleration};
use joiner_solver::Options;

use crate::objects::nodes::has_do_not_disrupt;
use crate::view::View;

/// New nodes for a static pool. The snapshot has only that pool.
#[derive(Default)]
pub struct StaticPlan {
    pub snapshot: Snapshot,
    pub nodes: Vec<PlannedNode>,
    /// Why there are fewer than were wanted.
    pub obstacle: Option<String>,
}

/// Whether a plan may count on the place that a replaced node has in its pool's limit and in its reservation.
#[derive(Clone, Copy, PartialEq)]
enum Vacancy {
    None,
    OfReplaced,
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

/// Nodes of an earlier kind are given up first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Occupancy {
    Unlaunched,
    Empty,
    InUse,
    Protected,
}

struct RankedClaim<'a> {
    claim: &'a Arc<NodeClaim>,
    occupancy: Occupancy,
    /// The disruption cost in millionths, which falls as the claim nears its expiry.
    cost: u64,
}

/// As with Karpenter, the type of a static node is left to the launch.
fn leave_type_open(node: &mut PlannedNode, pool: &Pool) {
    let is_narrowed = |test: &Requirement| [keys::INSTANCE_TYPE, keys::CAPACITY_TYPE].contains(&&*test.key);
    node.requirements.retain(|test| !is_narrowed(test));
    node.requirements.extend(pool.requirements.iter().filter(|test| is_narrowed(test)).cloned());
}

impl<'a> View<'a> {
    /// How many nodes the pool should have, if it is static and that feature is on.
    pub fn replicas(&self, pool: &NodePool) -> Option<usize> {
        let is_on = self.settings.features.static_pools && !pool.metadata.is_deleting();
        usize::try_from(pool.spec.replicas.filter(|_| is_on)?).ok()
    }

    /// Plans `wanted` more nodes. The `replaced` claim counts neither in its zone nor against the caps.
    pub fn plan_static(&self, pool: &NodePool, wanted: usize, replaced: Option<&NodeClaim>) -> StaticPlan {
        self.plan_static_within(pool, wanted, replaced, Vacancy::None)
    }

    /// Whether the claim's node could be replaced once it has gone.
    pub fn has_successor_once_gone(&self, pool: &NodePool, claim: &NodeClaim) -> bool {
        !self.plan_static_within(pool, 1, Some(claim), Vacancy::OfReplaced).nodes.is_empty()
    }

    fn plan_static_within(
        &self,
        pool: &NodePool,
        wanted: usize,
        replaced: Option<&NodeClaim>,
        vacancy: Vacancy,
    ) -> StaticPlan {
        let name = &pool.metadata.name;
        let mut caps = self.cap_headroom();
        if let Some(claim) = replaced {
            let footprint = self.footprint(claim);
            for (cap, left) in &mut caps {
                *left += footprint.charge(cap);
            }
        }
        let Some(mut usable) = self.solver_pool(pool, &caps) else { return StaticPlan::default() };
        // Here `limits.nodes` counts the nodes that are leaving too.
        if let Some((_, left)) = usable.headroom.iter_mut().find(|(limit, _)| limit == "nodes") {
            *left -= self.cluster.claims_in(name).filter(|claim| !self.is_staying(claim)).count() as i64;
            *left += i64::from(vacancy == Vacancy::OfReplaced);
        }
        let type_matters = !caps.is_empty() || usable.mix.is_some() || self.pool_options(name).replaces_for_daemons;
        let pods = self.placeholders(&usable, wanted, replaced);
        let mut snapshot = Snapshot { pods, pools: vec![usable], min_priority: None, ..self.empty_snapshot() };
        if let Some(claim) = replaced.filter(|_| vacancy == Vacancy::OfReplaced) {
            self.release_reservation(claim, &mut snapshot);
        }
        let mut plan = joiner_solver::solve(&snapshot, Options { respect_preferences: true, ..self.settings.solver });
        let usable = &snapshot.pools[0];
        for node in &mut plan.nodes {
            node.pods.clear();
            node.requests = Resources::default();
            let is_paid_for = node.commitment.is_some()
                || usable.catalog.offerings[node.offering].capacity_type == CapacityType::Reserved;
            if !type_matters && !is_paid_for {
                leave_type_open(node, usable);
            }
        }
        let obstacle = plan.refusals.first().map(|refusal| refusal.to_string().replace("the pod", "its DaemonSets"));
        StaticPlan { snapshot, nodes: plan.nodes, obstacle }
    }

    /// One pod for each new node, which prefers the zone that has the fewest nodes by then.
    fn placeholders(&self, pool: &Pool, wanted: usize, replaced: Option<&NodeClaim>) -> Vec<Arc<Pod>> {
        let catalog = &pool.catalog;
        let open: BTreeSet<usize> = pool.available.ones().map(|id| catalog.offerings[id].zone).collect();
        let zones = open.into_iter().map(|zone| &*catalog.zones[zone].name);
        // A failing zone always has the fewest nodes, and would get every launch.
        let mut nodes_by_zone: BTreeMap<&str, usize> =
            zones.filter(|zone| !self.is_zone_failing(&pool.name, zone)).map(|zone| (zone, 0)).collect();
        for claim in self.staying_claims(&pool.name) {
            let is_replaced = replaced.is_some_and(|old| old.metadata.name == claim.metadata.name);
            if let Some(count) = nodes_by_zone.get_mut(zone_of(claim)).filter(|_| !is_replaced) {
                *count += 1;
            }
        }
        let pod_by_zone: BTreeMap<&str, Arc<Pod>> =
            nodes_by_zone.keys().map(|zone| (*zone, placeholder(zone))).collect();
        let mut pods = Vec::new();
        for _ in 0..wanted {
            match nodes_by_zone.iter_mut().min_by_key(|(_, count)| **count) {
                Some((zone, count)) => {
                    *count += 1;
                    pods.push(pod_by_zone[zone].clone());
                }
                None => pods.push(placeholder("")),
            }
        }
        pods
    }

    /// The claims above the pool's replicas: unlaunched ones first, then empty ones, and protected ones last. Among
    /// equals, the zone with the most nodes gives up the one that is cheapest to disrupt.
    pub fn surplus(&self, pool: &NodePool) -> Vec<Arc<NodeClaim>> {
        let claims: Vec<&Arc<NodeClaim>> = self.staying_claims(&pool.metadata.name).collect();
        let replicas = self.replicas(pool).unwrap_or(usize::MAX);
        if claims.len() <= replicas {
            return Vec::new();
        }
        let mut nodes_by_zone: BTreeMap<&str, usize> = BTreeMap::new();
        for claim in &claims {
            *nodes_by_zone.entry(zone_of(claim)).or_default() += 1;
        }
        let mut left: Vec<RankedClaim> = claims.into_iter().map(|claim| self.rank(claim)).collect();
        let mut surplus = Vec::new();
        while left.len() > replicas {
            let order = |each: &RankedClaim| (each.occupancy, Reverse(nodes_by_zone[zone_of(each.claim)]), each.cost);
            let Some(first) = (0..left.len()).min_by_key(|index| order(&left[*index])) else { break };
            let claim = left.remove(first).claim;
            *nodes_by_zone.entry(zone_of(claim)).or_default() -= 1;
            surplus.push(claim.clone());
        }
        surplus
    }

    fn rank(&self, claim: &'a Arc<NodeClaim>) -> RankedClaim<'a> {
        let pods = || self.cluster.pods_on(&claim.status.node_name);
        let is_protected = self.cluster.node_of(claim).is_some_and(|node| has_do_not_disrupt(node))
            || pods().any(|pod| pod.is_active() && pod.is_protected(self.now));
        let occupancy = if !claim.is_launched() {
            Occupancy::Unlaunched
        } else if is_protected {
            Occupancy::Protected
        } else if self.cluster.has_workload_on(&claim.status.node_name) {
            Occupancy::InUse
        } else {
            Occupancy::Empty
        };
        let lifetime = claim.spec.expire_after.as_deref().and_then(parse_duration);
        let spent =
            lifetime.map_or(0.0, |span| self.now.since(claim.metadata.created()).div_duration_f64(span).min(1.0));
        RankedClaim { claim, occupancy, cost: (self.disruption_cost(pods()) * (1.0 - spent) * 1e6) as u64 }
    }
}
