//! Builds the input of the consolidation search from the cluster and its eligible nodes, for `controllers::disruption`.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodeClaim, NodePool};
use joiner_model::{Key, Pod, Snapshot};
use joiner_solver::{Allowance, Candidate, ConsolidationInput};

use crate::objects::claims::reservation_of;
use crate::options::pool::PoolOptions;
use crate::view::View;
use crate::view::budgets::BudgetStatus;
use crate::view::candidates::Eligible;
use crate::view::usage::Coverage;

/// This is more than a reserved node costs. Such a node is paid for anyway, so giving it up saves nothing.
const MIN_SAVING_IF_PAID_FOR: f64 = 0.001;

/// One pool in one round of disruption. Its nodes are either all to be repaired, or none of them.
pub struct PoolRound {
    pub pool: Arc<NodePool>,
    pub options: PoolOptions,
    pub budget: BudgetStatus,
    /// The rate of the options, raised while the pool's demand moves.
    pub eviction_rate: f64,
    pub eligible: Vec<Eligible>,
}

pub struct Search {
    pub input: ConsolidationInput,
    /// The claim of each of the input's candidates.
    pub claims: Vec<Key>,
    /// What each pool costs an hour, for each unit of its disruption cost.
    pub usd_per_disruption_cost: BTreeMap<String, f64>,
}

impl Search {
    /// Lets the search act as if the budgets allowed all moves at once.
    pub fn ignore_budgets(&mut self) {
        self.input.allowances.fill(Allowance { at_most: usize::MAX, to_save: usize::MAX, to_update: usize::MAX });
    }
}

impl View<'_> {
    /// The `planned_moves` are the sets of claims that the last search meant to remove together.
    pub fn search(&self, rounds: &[PoolRound], planned_moves: &[Vec<Key>]) -> Search {
        let snapshot = self.consolidation_snapshot(rounds);
        let hosts: BTreeMap<String, usize> =
            snapshot.hosts.iter().enumerate().map(|(index, host)| (host.name.clone(), index)).collect();
        let has_changed = |name: &str| {
            self.claim_of_host(name).and_then(|claim| self.quiet_from(claim)).is_some_and(|from| self.now < from)
        };
        let recently_changed = hosts.iter().filter(|(name, _)| has_changed(name)).map(|(_, index)| *index).collect();
        let input = ConsolidationInput {
            snapshot,
            recently_changed,
            zones_of_failed_starts: self.zones_of_failed_starts(),
            spot_to_spot: self.settings.spot_to_spot,
            ..ConsolidationInput::default()
        };
        let mut search = Search { input, claims: Vec::new(), usd_per_disruption_cost: BTreeMap::new() };
        let coverage = self.coverage();
        let min_saving_if_paid_for = self.min_saving_if_paid_for(rounds, &coverage);
        for round in rounds {
            self.add_pool(&mut search, round, &hosts, &coverage, min_saving_if_paid_for);
        }
        let indices: BTreeMap<&Key, usize> = search.claims.iter().zip(0..).collect();
        let still_possible = |claims: &Vec<Key>| claims.iter().map(|claim| indices.get(claim).copied()).collect();
        search.input.planned_moves = planned_moves.iter().filter_map(still_possible).collect();
        search
    }

    /// Its pods are those that need a place in any case, or are about to. Hosts that are not settled take none of a
    /// move's pods.
    fn consolidation_snapshot(&self, rounds: &[PoolRound]) -> Snapshot {
        let leaving = self.cluster.nodes().values().filter(|node| self.is_about_to_leave(node));
        let moving =
            leaving.flat_map(|node| self.cluster.pods_on(&node.metadata.name)).filter(|pod| self.will_move(pod));
        let unassigned = self
            .cluster
            .pending_pods()
            .chain(moving)
            .filter(|pod| !self.in_flight.assignments.has(&pod.key) && self.consumer_wait(pod).is_none());
        let mut snapshot = self.snapshot(unassigned.cloned().collect());
        for expected in self.expected_growth() {
            snapshot.pods.extend(std::iter::repeat_n(expected.pod, expected.count));
        }
        // A move of several replacements is too dear a way to learn whether such a zone works again.
        snapshot.unproven_zones.extend(self.zones_of_last_failed_starts());
        for pool in &mut snapshot.pools {
            // An empty node may be kept for long, and must not keep a drifted or unhealthy one from being replaced.
            let must_replace = |round: &PoolRound| {
                round.pool.metadata.name == pool.name && round.eligible.iter().any(|each| each.must_go())
            };
            if let Some(mix) = pool.mix.as_mut().filter(|_| !rounds.iter().any(must_replace)) {
                mix.on_demand -= self.uncertain_on_demand_cpu(&pool.name);
            }
        }
        for host in &mut snapshot.hosts {
            let claim = self.claim_of_host(&host.name);
            host.closed |= claim.is_some_and(|claim| {
                let is_replacement = self.in_flight.removals.is_replacement(&(&claim.metadata).into());
                let is_unhealthy = self.cluster.node_of(claim).is_some_and(|node| self.is_unhealthy(node));
                !self.is_open(claim) || is_replacement || is_unhealthy || claim.status.conditions.is_true("Drifted")
            });
            // A move onto such a node would save nothing, since the pods that it is kept for would get another.
            host.closed |= self.in_flight.passes.expects_pod(&host.name.as_str().into(), self.now)
                && !self.cluster.has_workload_on(&host.name);
            // A move counts on no volume that an existing node has yet to publish.
            host.is_new &= host.closed;
            match claim.filter(|claim| claim.is_registered()) {
                Some(claim) => host.pods.extend(self.units_on(claim).cloned()),
                None => host.pods.extend_from_slice(self.in_flight.buffers.on(&host.name)),
            }
        }
        snapshot
    }

    /// A node with no pods is about to go, and one in a zone where nodes fail to start will hardly come. A move to spot
    /// that counted on either would soon be undone.
    fn uncertain_on_demand_cpu(&self, pool: &str) -> i64 {
        let doubtful = self.doubtful_claims();
        let is_unused = |claim: &NodeClaim| !self.has_or_awaits_pods(claim) && self.units_on(claim).next().is_none();
        let uncertain = self.staying_claims(pool).filter(|claim| is_unused(claim) || doubtful.contains(claim));
        let footprints = uncertain.map(|claim| self.footprint(claim));
        footprints.filter(|footprint| !footprint.is_spot).map(|footprint| footprint.capacity.cpu).sum()
    }

    /// While some node is at its full price, it is better emptied into one that is paid for than the other way round.
    fn min_saving_if_paid_for(&self, rounds: &[PoolRound], coverage: &Coverage) -> f64 {
        let mut eligible = rounds.iter().flat_map(|round| &round.eligible);
        let has_unpaid =
            eligible.any(|each| coverage.by_claim.get(&each.key()).is_none_or(|cover| cover.prepaid == 0.0));
        let node_cost = if has_unpaid && !coverage.by_claim.is_empty() { self.supply.options().node_cost } else { 0.0 };
        MIN_SAVING_IF_PAID_FOR + node_cost
    }

    /// Adds the pool's budget, and its eligible nodes as candidates.
    fn add_pool(
        &self,
        search: &mut Search,
        round: &PoolRound,
        hosts: &BTreeMap<String, usize>,
        coverage: &Coverage,
        min_saving_if_paid_for: f64,
    ) {
        let (input, name) = (&mut search.input, &round.pool.metadata.name);
        let weight = round.pool.spec.weight.unwrap_or(0);
        let has_better_pool =
            input.snapshot.pools.iter().any(|other| other.weight > weight && !other.available.is_clear());
        let cost_per_pod = self.cost_per_pod(&round.pool);
        search.usd_per_disruption_cost.insert(name.clone(), cost_per_pod);
        for each in &round.eligible {
            let Some(&host) = hosts.get(&each.node.metadata.name) else { continue };
            let key = each.key();
            let footprint = self.footprint(&each.claim);
            let cover = coverage.by_claim.get(&key);
            let prepaid = cover.map_or(0.0, |cover| cover.prepaid);
            let price = footprint.price - prepaid;
            let is_paid_for = prepaid > 0.0 || reservation_of(&each.claim, self.provider()).is_some();
            let eviction_cost = cost_per_pod * self.disruption_cost(each.pods.iter());
            let min_saving = (round.options.min_saving.share * price)
                .max(round.options.min_saving.usd_per_hour)
                .max(if is_paid_for { min_saving_if_paid_for } else { 0.0 })
                .max(round.eviction_rate * eviction_cost);
            // Repair moves even the pods that are protected.
            let moves =
                |pod: &Pod| self.will_move(pod) || each.reason == DisruptionReason::Unhealthy && pod.is_reschedulable();
            input.snapshot.hosts[host].pods.retain(|pod| !pod.is_buffer_unit() && !moves(pod));
            let first_pod = input.snapshot.pods.len();
            input.snapshot.pods.extend(each.pods.iter().cloned());
            input.candidates.push(Candidate {
                host,
                pods: (first_pod..input.snapshot.pods.len()).collect(),
                pool: input.snapshot.pools.iter().position(|pool| pool.name == *name),
                footprint,
                commitment: cover.map(|cover| (cover.commitment, cover.amount)),
                returns_above: (has_better_pool && round.options.returns_to_preferred).then_some(weight),
                allowance: input.allowances.len(),
                price,
                min_saving,
                eviction_cost,
                is_outdated: each.must_go(),
                is_wanted: self.in_flight.candidates.since().contains_key(&key),
            });
            search.claims.push(key);
        }
        let is_repair = round.eligible.iter().any(|each| each.reason == DisruptionReason::Unhealthy);
        input.allowances.push(Allowance {
            at_most: round.budget.allowance(DisruptionReason::Underutilized),
            to_save: round.budget.available(DisruptionReason::Underutilized),
            to_update: round.budget.available(if is_repair {
                DisruptionReason::Unhealthy
            } else {
                DisruptionReason::Drifted
            }),
        });
    }

    fn cost_per_pod(&self, pool: &NodePool) -> f64 {
        let claims = || self.cluster.claims_in(&pool.metadata.name);
        let disruption: f64 =
            claims().map(|claim| self.disruption_cost(self.cluster.pods_on(&claim.status.node_name))).sum();
        claims().filter_map(|claim| self.price_of(claim)).sum::<f64>() / disruption.max(1.0)
    }
}
