//! In shadow mode, beside another autoscaler, Joiner says what it would launch and launches nothing.
//!
//! Pods that become pending together make an *episode*. It is planned as if the other had launched nothing for it, and
//! once its pods are bound the two bills are compared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Placement, Plan, Pod, Snapshot};

use crate::outbox::Outbox;
use crate::outbox::pending::SolverPending;
use crate::protocol::{Effect, Question};
use crate::report::{Measure, Report, Sample, some_offerings};
use crate::state::State;
use crate::time::{minutes, seconds};
use crate::view::View;

/// Pods that wait longer than this are no fair comparison.
const LONGEST_EPISODE: Duration = minutes(15);

#[derive(Default)]
pub struct ShadowProvisioning {
    episode: Option<Episode>,
    /// The UIDs of the pending pods that an episode has covered.
    reported: BTreeSet<Box<str>>,
    /// The pools that could launch then, with their generations.
    pools: Vec<(Key, i64)>,
}

struct Episode {
    began: Time,
    /// The claims that had working nodes before it.
    earlier: BTreeSet<Key>,
    /// Its pods, as they were while pending.
    pods: BTreeMap<Key, Arc<Pod>>,
    /// The pods that the plan has a place for.
    placed: Vec<Key>,
    /// What the plan costs in dollars an hour.
    price: f64,
}

impl Episode {
    fn new(view: View) -> Self {
        let working = view.cluster.claims().iter().filter(|(_, claim)| claim.is_initialized());
        let earlier = working.map(|(key, _)| key.clone()).collect();
        Self { began: view.now, earlier, pods: BTreeMap::new(), placed: Vec::new(), price: 0.0 }
    }

    /// The cluster without what the other autoscaler has done for the episode.
    fn snapshot(&self, view: View) -> Snapshot {
        let mut snapshot = view.snapshot(self.pods.values().cloned().collect());
        snapshot.hosts.retain(|host| {
            view.claim_of_host(&host.name).is_none_or(|claim| self.earlier.contains(&Key::from(&claim.metadata)))
        });
        for host in &mut snapshot.hosts {
            host.pods.retain(|pod| !self.pods.contains_key(&pod.key));
        }
        snapshot
    }

    /// What the nodes cost that the other autoscaler launched for it. That cannot be told if a pod has been deleted.
    fn actual_price(&self, view: View) -> Option<f64> {
        let mut launched: BTreeMap<Key, f64> = BTreeMap::new();
        for key in &self.placed {
            let pod = view.cluster.pods().get(key)?;
            if let Some(claim) = pod.node.as_deref().and_then(|node| view.claim_of_host(node)) {
                launched.insert((&claim.metadata).into(), view.price_of(claim).unwrap_or(0.0));
            }
        }
        launched.retain(|claim, _| !self.earlier.contains(claim));
        Some(launched.values().fold(0.0, |sum, price| sum + price))
    }
}

impl ShadowProvisioning {
    pub fn begin_pass(&mut self, state: &mut State, out: &mut Outbox) {
        let view = state.view();
        let fresh = self.take_fresh_pods(view);
        if self.episode.is_some() || !fresh.is_empty() {
            out.provision_within(seconds(5));
        }
        if fresh.is_empty() {
            return self.compare_bills(view, out);
        }
        let episode = self.episode.get_or_insert_with(|| Episode::new(view));
        episode.pods.retain(|key, _| view.cluster.pods().contains_key(key));
        episode.pods.extend(fresh.into_iter().map(|pod| (pod.key.clone(), pod)));
        out.ask_solver(
            Question::Schedule(Arc::new(episode.snapshot(view)), view.settings.solver),
            SolverPending::ShadowProvisioning,
        );
        state.in_flight.passes.begin(episode.pods.len(), state.now);
    }

    /// Returns the pending pods that no episode has covered, which from then on count as covered.
    fn take_fresh_pods(&mut self, view: View) -> Vec<Arc<Pod>> {
        let usable = view.cluster.pools().iter().filter(|(_, pool)| view.usable_class(&pool.class_ref().name).is_ok());
        let pools: Vec<(Key, i64)> = usable.map(|(key, pool)| (key.clone(), pool.metadata.generation)).collect();
        // Pods that had no place may have one now.
        if pools != self.pools {
            self.pools = pools;
            self.reported.clear();
        }
        let fresh = view.cluster.pending_pods().filter(|pod| !self.reported.contains(&pod.uid)).cloned().collect();
        self.reported = view.cluster.pending_pods().map(|pod| pod.uid.clone()).collect();
        fresh
    }

    pub fn report_plan(&mut self, snapshot: &Snapshot, plan: &Plan, out: &mut Outbox) {
        for reason in plan.refusals.iter().map(ToString::to_string).collect::<BTreeSet<String>>() {
            out.emit(Report::info("would leave pods pending").detail(reason));
        }
        if plan.order.is_empty() {
            self.episode = None;
        }
        let Some(episode) = &mut self.episode else { return };
        let placed =
            snapshot.pods.iter().zip(&plan.placements).filter(|(_, place)| !matches!(place, Placement::Refused(_)));
        episode.placed = placed.map(|(pod, _)| pod.key.clone()).collect();
        episode.price = plan.price();
        out.emit(
            Report::info("would launch")
                .field("pods", episode.placed.len())
                .field("nodes", plan.nodes.len())
                .field("machines", some_offerings(snapshot, plan.nodes.iter()))
                .field("usd-per-hour", format!("{:.4}", plan.price())),
        );
    }

    fn compare_bills(&mut self, view: View, out: &mut Outbox) {
        let is_bound = |key: &Key| view.cluster.pods().get(key).is_none_or(|pod| pod.node.is_some());
        self.episode.take_if(|episode| view.now > episode.began + LONGEST_EPISODE);
        let Some(episode) = self.episode.take_if(|episode| episode.placed.iter().all(is_bound)) else { return };
        let Some(actual) = episode.actual_price(view) else { return };
        out.emit(
            Report::info("compared launches")
                .field("pods", episode.placed.len())
                .field("planned-usd-per-hour", format!("{:.4}", episode.price))
                .field("actual-usd-per-hour", format!("{actual:.4}"))
                .field("saving-usd-per-hour", format!("{:.4}", actual - episode.price)),
        );
        for (source, amount) in [("planned", episode.price), ("actual", actual)] {
            let name = "joiner_shadow_launched_usd_per_hour_total";
            out.emit(Effect::Record(Sample::new(Measure::Counter, name, &[("source", source)], amount)));
        }
    }
}
