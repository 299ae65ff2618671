//! The cluster and its candidates, as the consolidation search gets to see them.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::DisruptionReason::{Drifted, Underutilized};
use joiner_api::{NodePool, keys};
use joiner_model::Key;
use joiner_solver::{Allowance, Candidate, ConsolidationInput};

use super::candidates::disruption_cost;
use super::rounds::PoolRound;
use crate::Engine;

/// More than a reserved node costs. It is paid for anyway, so giving it up saves nothing.
const PAID_FOR_TOLL: f64 = 0.001;

impl Engine {
    /// Also returns the claim of each candidate.
    pub(super) fn survey(&mut self, rounds: &[PoolRound]) -> (ConsolidationInput, Vec<Key>) {
        let leaving = self
            .cluster
            .nodes
            .values()
            .filter(|node| self.is_leaving(node))
            .flat_map(|node| self.cluster.pods_on(&node.metadata.name));
        let pending = self.cluster.pending.iter().filter_map(|key| self.cluster.pods.get(key));
        let homeless = pending
            .chain(leaving.filter(|pod| self.will_move(pod)))
            .filter(|pod| !self.provisioning.promises.has(&pod.key));
        let mut snapshot = self.snapshot(homeless.cloned().collect());
        for host in &mut snapshot.hosts {
            let claim = self.claim_of_host(&host.name);
            let is_unsettled = |claim: &Arc<joiner_api::NodeClaim>| {
                let is_replacement = self.disruption.awaits(&(&claim.metadata).into());
                !self.is_open(claim) || is_replacement || claim.status.conditions.is_true("Drifted")
            };
            host.closed |= claim.is_some_and(is_unsettled);
            let units = claim
                .filter(|claim| claim.is_registered())
                .map_or_else(|| self.buffers.on(&host.name).to_vec(), |claim| self.units_on(claim).cloned().collect());
            host.pods.extend(units);
        }
        let hosts: BTreeMap<String, usize> =
            snapshot.hosts.iter().enumerate().map(|(index, host)| (host.name.clone(), index)).collect();
        let is_restless = |name: &&String| {
            self.claim_of_host(name).and_then(|claim| self.quiet_from(claim)).is_some_and(|from| self.now < from)
        };
        let recently_changed = hosts.keys().filter(is_restless).map(|name| hosts[name]).collect();
        let mut survey = ConsolidationInput {
            snapshot,
            recently_changed,
            spot_to_spot: self.settings.spot_to_spot,
            ..ConsolidationInput::default()
        };
        let (mut claims, coverage) = (Vec::new(), self.coverage());
        // While some node is at its full price, it is better emptied into one that is paid for than the other way round.
        let all = || rounds.iter().flat_map(|round| &round.eligible);
        let has_unpaid = all()
            .any(|each| coverage.by_claim.get(&(&each.claim.metadata).into()).is_none_or(|cover| cover.prepaid == 0.0));
        let paid_for_toll =
            PAID_FOR_TOLL + if has_unpaid && !coverage.by_claim.is_empty() { self.options.node_cost } else { 0.0 };
        self.disruption.costs_per_pod.clear();
        for round in rounds {
            let weight = round.pool.spec.weight.unwrap_or(0);
            let has_better =
                survey.snapshot.pools.iter().any(|other| other.weight > weight && !other.available.is_clear());
            let returns_above = (has_better && round.options.returns_to_preferred).then_some(weight);
            let (name, standing) = (&round.pool.metadata.name, round.standing);
            let cost_per_pod = self.cost_per_pod(&round.pool);
            self.disruption.costs_per_pod.insert(name.clone(), cost_per_pod);
            let rate = round.options.eviction_rate * cost_per_pod;
            for each in &round.eligible {
                let Some(&host) = hosts.get(&each.node.metadata.name) else { continue };
                let (key, footprint) = (Key::from(&each.claim.metadata), self.footprint(&each.claim));
                let cover = coverage.by_claim.get(&key);
                let prepaid = cover.map_or(0.0, |cover| cover.prepaid);
                let (price, pods) = (footprint.price - prepaid, &mut survey.snapshot.pods);
                survey.snapshot.hosts[host].pods.retain(|pod| !pod.is_buffer_unit() && !self.will_move(pod));
                pods.extend(each.pods.iter().cloned());
                survey.candidates.push(Candidate {
                    host,
                    pods: (pods.len() - each.pods.len()..pods.len()).collect(),
                    pool: survey.snapshot.pools.iter().position(|pool| pool.name == *name),
                    footprint,
                    commitment: cover.map(|cover| (cover.commitment, cover.amount)),
                    returns_above,
                    allowance: survey.allowances.len(),
                    price,
                    min_saving: (round.options.min_saving.share * price)
                        .max(round.options.min_saving.usd_per_hour)
                        .max(if prepaid > 0.0 || each.claim.metadata.labels.contains_key(keys::RESERVATION) {
                            paid_for_toll
                        } else {
                            0.0
                        })
                        .max(rate * disruption_cost(each.pods.iter())),
                    is_outdated: each.reason == Drifted,
                    is_wanted: self.disruption.wanted.contains_key(&key),
                });
                claims.push(key);
            }
            survey.allowances.push(Allowance {
                at_most: standing.allowance(Underutilized),
                to_save: standing.available(Underutilized),
                to_update: standing.available(Drifted),
            });
        }
        let indices: BTreeMap<&Key, usize> = claims.iter().zip(0..).collect();
        let set = |keys: &Vec<Key>| keys.iter().map(|key| indices.get(key).copied()).collect();
        survey.planned_moves = self.disruption.planned_moves.iter().filter_map(set).collect();
        (survey, claims)
    }

    fn cost_per_pod(&self, pool: &NodePool) -> f64 {
        let claims = || self.cluster.claims_in(&pool.metadata.name);
        let disruption: f64 =
            claims().map(|claim| disruption_cost(self.cluster.pods_on(&claim.status.node_name))).sum();
        claims().filter_map(|claim| self.price_of(claim)).sum::<f64>() / disruption.max(1.0)
    }
}
