//! Shadow mode: beside another autoscaler, Joiner says what it would do and does none of it.
//!
//! Pods that become pending together make an *episode*. It is planned as if the other had launched nothing for it, and
//! once its pods are bound the two bills are compared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Placement, Plan, PlannedNode, Pod, Snapshot};
use joiner_solver::{ConsolidationInput, Proposal};

use crate::agenda::{Task, minutes, seconds};
use crate::metrics::Gauges;
use crate::protocol::{Product, Work};
use crate::report::some_of;
use crate::{Effect, Engine, Measure, Report, Sample};

/// Pods that wait longer than this are no fair comparison.
const LONGEST_EPISODE: Duration = minutes(15);

#[derive(Default)]
pub struct Shadow {
    episode: Option<Episode>,
    /// Pending pods that an episode has covered.
    reported: BTreeSet<Box<str>>,
    /// The pools that could launch then, with their generations.
    pools: Vec<(Key, i64)>,
    /// The nodes that Joiner would remove, and what that saves.
    removal: (Vec<String>, f64),
}

struct Episode {
    began: Time,
    /// The claims that had working nodes before it.
    earlier: BTreeSet<Key>,
    /// As they were while pending.
    pods: BTreeMap<Key, Arc<Pod>>,
    /// Those that the plan has a place for.
    placed: Vec<Key>,
    price: f64,
}

fn machines<'a>(snapshot: &Snapshot, nodes: impl Iterator<Item = &'a PlannedNode>) -> String {
    some_of(nodes.map(|node| snapshot.pools[node.pool].catalog.offering_key(node.offering)))
}

impl Task {
    pub(crate) fn runs_in_shadow(&self) -> bool {
        matches!(self, Self::Class(_) | Self::Provision | Self::Disrupt)
    }
}

impl Engine {
    pub(crate) fn provision_in_shadow(&mut self) {
        let usable = self.cluster.pools.iter().filter(|(_, pool)| self.usable_class(&pool.class_ref().name).is_ok());
        let pools: Vec<(Key, i64)> = usable.map(|(key, pool)| (key.clone(), pool.metadata.generation)).collect();
        // Pods that had no place may have one now.
        if std::mem::replace(&mut self.shadow.pools, pools) != self.shadow.pools {
            self.shadow.reported.clear();
        }
        let pending: Vec<Arc<Pod>> =
            self.cluster.pending.iter().filter_map(|key| self.cluster.pods.get(key)).cloned().collect();
        let before = std::mem::replace(&mut self.shadow.reported, pending.iter().map(|pod| pod.uid.clone()).collect());
        let fresh: Vec<Arc<Pod>> = pending.into_iter().filter(|pod| !before.contains(&pod.uid)).collect();
        if self.shadow.episode.is_some() || !fresh.is_empty() {
            self.provision_by(self.now + seconds(5));
        }
        if fresh.is_empty() {
            return self.compare_bills();
        }
        let mut episode = self.shadow.episode.take().unwrap_or_else(|| {
            let working = self.cluster.claims.iter().filter(|(_, claim)| claim.is_initialized());
            Episode {
                began: self.now,
                earlier: working.map(|(key, _)| key.clone()).collect(),
                pods: BTreeMap::new(),
                placed: Vec::new(),
                price: 0.0,
            }
        });
        episode.pods.retain(|key, _| self.cluster.pods.contains_key(key));
        episode.pods.extend(fresh.into_iter().map(|pod| (pod.key.clone(), pod)));
        let mut snapshot = self.snapshot(episode.pods.values().cloned().collect());
        snapshot.hosts.retain(|host| {
            self.claim_of_host(&host.name).is_none_or(|claim| episode.earlier.contains(&(&claim.metadata).into()))
        });
        snapshot.hosts.iter_mut().for_each(|host| host.pods.retain(|pod| !episode.pods.contains_key(&pod.key)));
        self.provisioning.solving = Some((episode.pods.len(), self.now));
        self.shadow.episode = Some(episode);
        self.compute(Work::Solve(Arc::new(snapshot), self.settings.solver), |engine, product| {
            engine.provisioning.solving = None;
            engine.agenda.now(Task::Provision);
            if let Product::Plan(snapshot, plan) = product {
                engine.report_plan(&snapshot, &plan);
            }
        });
    }

    fn report_plan(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let reasons: BTreeSet<String> = plan.refusals.iter().map(ToString::to_string).collect();
        reasons.iter().for_each(|reason| self.emit(Report::info("would leave pods pending").detail(reason)));
        self.shadow.episode.take_if(|_| plan.order.is_empty());
        let Some(episode) = &mut self.shadow.episode else { return };
        let placed =
            snapshot.pods.iter().zip(&plan.placements).filter(|(_, place)| !matches!(place, Placement::Refused(_)));
        (episode.placed, episode.price) = (placed.map(|(pod, _)| pod.key.clone()).collect(), plan.price());
        let report = Report::info("would launch").field("pods", episode.placed.len()).field("nodes", plan.nodes.len());
        self.emit(
            report
                .field("machines", machines(snapshot, plan.nodes.iter()))
                .field("usd-per-hour", format!("{:.4}", plan.price())),
        );
    }

    fn compare_bills(&mut self) {
        let (cluster, now) = (&self.cluster, self.now);
        let is_bound = |key: &Key| cluster.pods.get(key).is_none_or(|pod| pod.node.is_some());
        self.shadow.episode.take_if(|episode| now > episode.began + LONGEST_EPISODE);
        let Some(episode) = self.shadow.episode.take_if(|episode| episode.placed.iter().all(is_bound)) else { return };
        let hosts = episode.placed.iter().filter_map(|key| self.claim_of_host(cluster.pods.get(key)?.node.as_deref()?));
        let launched: BTreeMap<Key, f64> = hosts
            .map(|claim| (Key::from(&claim.metadata), self.price_of(claim).unwrap_or(0.0)))
            .filter(|(key, _)| !episode.earlier.contains(key))
            .collect();
        // Pods that were deleted meanwhile may have had nodes that cannot be told any more.
        if !episode.placed.iter().all(|key| cluster.pods.contains_key(key)) {
            return;
        }
        let actual = launched.values().fold(0.0, |sum, price| sum + price);
        let report = Report::info("compared launches").field("pods", episode.placed.len());
        let amounts = [
            ("planned-usd-per-hour", episode.price),
            ("actual-usd-per-hour", actual),
            ("saving-usd-per-hour", actual - episode.price),
        ];
        self.emit(
            amounts.into_iter().fold(report, |report, (name, amount)| report.field(name, format!("{amount:.4}"))),
        );
        for (source, amount) in [("planned", episode.price), ("actual", actual)] {
            self.emit(Effect::Record(Sample::new(
                Measure::Counter,
                "joiner_shadow_launched_usd_per_hour_total",
                &[("source", source)],
                amount,
            )));
        }
    }

    /// Says so whenever the answer changes.
    pub(crate) fn report_removals(&mut self, survey: &ConsolidationInput, proposal: &Proposal) {
        let removed = proposal.moves.iter().flat_map(|each| &each.removes);
        let nodes: Vec<String> =
            removed.map(|index| survey.snapshot.hosts[survey.candidates[*index].host].name.clone()).collect();
        let saving = proposal.moves.iter().fold(0.0, |sum, each| sum + each.saving);
        if nodes != self.shadow.removal.0 && !nodes.is_empty() {
            let replacements = machines(&survey.snapshot, proposal.moves.iter().flat_map(|each| &each.launches));
            let report =
                Report::info("would remove").field("nodes", some_of(&nodes)).field("replacements", replacements);
            self.emit(report.field("saving-usd-per-hour", format!("{saving:.4}")));
        }
        self.shadow.removal = (nodes, saving);
    }

    pub(crate) fn shadow_gauges(&self, gauge: Gauges) {
        if self.settings.is_shadow {
            gauge("joiner_shadow_removable_nodes", &[], self.shadow.removal.0.len() as f64);
            gauge("joiner_shadow_saving_usd_per_hour", &[], self.shadow.removal.1);
        }
    }
}
