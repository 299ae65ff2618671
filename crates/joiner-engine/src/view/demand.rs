//! Says what the latest arrivals and departures of pods mean for nodes: which pods to keep room for, and how much a
//! move must save to be worth its evictions.

use joiner_api::{ConsolidationPolicy, NodePool};
use joiner_model::{ExpectedPods, SchedulingSpec, Snapshot};

use crate::options::pool::PoolOptions;
use crate::view::View;

/// While demand moves, a layout does not last, so a move must save up to this many times as much for its evictions.
const UNSTEADY_FACTOR: f64 = 4.0;
/// That is reached when a pool's demand has swung by this share.
const FULL_SWING: f64 = 0.05;

impl View<'_> {
    /// Tells a snapshot of the pods that are likely to arrive while a node boots, and of the pools that may have room
    /// for them. That room must not be paid for for ever if they do not come.
    pub fn expect_pods(&self, snapshot: &mut Snapshot) {
        if self.supply.options().ignores_arrivals {
            return;
        }
        snapshot.expected = self.in_flight.arrivals.expected_for_launch(&snapshot.pods, self.now);
        for usable in &mut snapshot.pools {
            let Some(disruption) = self.cluster.pool_named(&usable.name).map(|pool| &pool.spec.disruption) else {
                continue;
            };
            let can_shrink = disruption.quiet_period().is_some()
                && disruption.consolidation_policy != ConsolidationPolicy::WhenEmpty;
            usable.takes_expected_pods = can_shrink || self.in_flight.arrivals.has_turnover(&usable.name, self.now);
        }
    }

    /// The pods that consolidation must leave room for.
    pub fn expected_growth(&self) -> Vec<ExpectedPods> {
        if self.supply.options().ignores_arrivals {
            Vec::new()
        } else {
            self.in_flight.arrivals.expected_growth(self.now)
        }
    }

    pub fn is_demand_moving(&self, pool: &NodePool) -> bool {
        let options = PoolOptions::of(pool);
        self.eviction_rate(pool, &options) > options.eviction_rate
    }

    /// The pool's eviction rate, raised while its demand moves. A rate that the user has chosen stays as it is.
    pub fn eviction_rate(&self, pool: &NodePool, options: &PoolOptions) -> f64 {
        if !options.has_default_eviction_rate() || self.supply.options().ignores_arrivals {
            return options.eviction_rate;
        }
        let nodes = || self.cluster.claims_in(&pool.metadata.name).filter_map(|claim| self.cluster.node_of(claim));
        let may_run_here = |spec: &SchedulingSpec| {
            spec.repelled_by(pool.spec.template.spec.taints()).is_none()
                && nodes().any(|node| spec.nodes.matches(&node.metadata.name, &node.metadata.labels))
        };
        let swing = self.in_flight.arrivals.swing(may_run_here);
        if swing == 0.0 {
            return options.eviction_rate;
        }
        let pods = nodes().flat_map(|node| self.cluster.pods_on(&node.metadata.name));
        let demand: f64 = pods.map(|pod| pod.spec.requests.size()).sum();
        // Steps of a tenth keep every small change from starting a new search.
        let unsteadiness = (10.0 * swing / (FULL_SWING * demand)).min(10.0).floor() / 10.0;
        options.eviction_rate * (1.0 + (UNSTEADY_FACTOR - 1.0) * unsteadiness)
    }
}
