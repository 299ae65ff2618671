//! Turns a plan into claims, promises and reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{ClaimResources, ClaimSpec, Meta, NodeClaim, Template, keys};
use joiner_model::{Key, Kind, Obstacle, Placement, Plan, PlannedNode, Pod, Refusal, Snapshot};

use super::steering::spreads_widely;
use crate::agenda::seconds;
use crate::pools::pool_hash;
use crate::report::{count, some_of};
use crate::{Engine, Report, names};

/// Kubernetes' own alphabet for generated names, which spells no words.
const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

impl Engine {
    fn still_waits(&self, pod: &Pod) -> bool {
        self.cluster
            .pods
            .get(&pod.key)
            .is_some_and(|now| now.uid == pod.uid && now.node == pod.node && now.is_reschedulable())
    }

    pub(super) fn commit(&mut self, snapshot: &Snapshot, plan: &Plan, took: Duration) {
        let for_new_nodes = || plan.nodes.iter().flat_map(|node| &node.pods).map(|pod| &snapshot.pods[*pod]);
        if for_new_nodes().filter(|pod| !self.still_waits(pod)).count() * 20 > for_new_nodes().count() {
            return self.provision_at_once();
        }
        (self.provisioning.unschedulable, self.provisioning.ignored) = (0, 0);
        self.provisioning.is_at_limit = plan.refusals.iter().any(|refusal| refusal.code() == "Limit");
        self.provisioning.with_room.clear();
        self.provisioning.expecting.retain(|_, until| *until > self.now);
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
            self.time_decision(pod, !matches!(placement, Placement::Refused(_)));
            match placement {
                Placement::Host(host) if self.still_waits(pod) => self.expect_on_host(pod, &snapshot.hosts[*host].name),
                Placement::Refused(refusal) => self.report_refusal(pod, &plan.refusals[*refusal]),
                _ => {}
            }
        }
        if plan.nodes.is_empty() {
            return;
        }
        self.emit(
            Report::info("found provisionable pod(s)")
                .field("Pods", some_of(for_new_nodes().map(|pod| &pod.key)))
                .field("duration", format!("{took:?}")),
        );
        let report = Report::info("computed new nodeclaim(s) to fit pod(s)")
            .field("nodeclaims", plan.nodes.len())
            .field("pods", for_new_nodes().count());
        self.emit(report.field("usd-per-hour", format!("{:.4}", plan.price())));
        let mut claims = Vec::new();
        for node in self.nodes_to_launch(snapshot, plan) {
            let pods: Vec<&Arc<Pod>> =
                node.pods.iter().map(|pod| &snapshot.pods[*pod]).filter(|pod| self.still_waits(pod)).collect();
            if let Some(claim) = self.draft_claim(snapshot, node, "provisioned") {
                self.note_launch_for(pods.iter().copied(), node.price);
                pods.into_iter().for_each(|pod| self.promise(pod, &claim));
                claims.push(claim);
            }
        }
        self.open_together(claims);
    }

    /// The scheduler binds the pods of a hard spread only while every zone keeps up. So if the plan counts on a zone that
    /// keeps failing, the nodes that are only for the same workloads in other zones are left to a later pass.
    fn nodes_to_launch<'a>(&self, snapshot: &Snapshot, plan: &'a Plan) -> Vec<&'a PlannedNode> {
        let is_in_failing_zone = |node: &PlannedNode| {
            let pool = &snapshot.pools[node.pool];
            let zone = &pool.catalog.zones[pool.catalog.offerings[node.offering].zone].name;
            self.pools.get(&pool.name.as_str().into()).is_some_and(|state| state.exclusions.is_zone_failing(zone))
        };
        let at_risk = plan.nodes.iter().filter(|node| is_in_failing_zone(node)).flat_map(|node| &node.pods);
        let spread = at_risk.map(|pod| &snapshot.pods[*pod]).filter(|pod| spreads_widely(pod));
        let workloads: BTreeSet<_> = spread.map(|pod| Arc::as_ptr(&pod.spec)).collect();
        let is_held_up = |pod: &usize| workloads.contains(&Arc::as_ptr(&snapshot.pods[*pod].spec));
        plan.nodes.iter().filter(|node| is_in_failing_zone(node) || !node.pods.iter().all(is_held_up)).collect()
    }

    fn expect_on_host(&mut self, pod: &Arc<Pod>, host: &str) {
        let starting = self.claim_of_host(host).filter(|claim| !self.is_open(claim));
        if let Some(claim) = starting.map(|claim| Key::from(&claim.metadata)) {
            self.provisioning.commits += 1;
            return self.promise(pod, &claim);
        }
        let until = self.now + (2 * self.settings.batch_max).max(seconds(20));
        self.provisioning.expecting.insert(host.into(), until);
        if pod.node.is_some() {
            self.provisioning.with_room.insert(pod.key.clone());
        } else {
            self.remind(
                Report::debug("pod fits an existing node")
                    .about_pod(pod)
                    .event("Nominated")
                    .detail(format!("Pod should schedule on: node/{host}")),
            );
        }
    }

    fn report_refusal(&mut self, pod: &Pod, refusal: &Refusal) {
        match refusal {
            Refusal::Unsupported | Refusal::Volume(..) | Refusal::LowPriority { .. } => self.provisioning.ignored += 1,
            _ => self.provisioning.unschedulable += 1,
        }
        let pools = if let Refusal::Pools(pools) = refusal { pools.as_slice() } else { &[] };
        for (name, _) in pools.iter().filter(|(_, obstacle)| *obstacle == Obstacle::NoInstanceType) {
            if let Some(pool) = self.cluster.pools.get(&name.as_str().into()) {
                let report = Report::error("nodepool requirements filtered out all instance types")
                    .about(Kind::NodePool, &pool.metadata);
                self.remind(report.event("NoCompatibleInstanceTypes").detail(Obstacle::NoInstanceType));
            }
        }
        // Such a pod, the controller's own for one, is not meant for any pool.
        let shuns_pools = |term: &Vec<joiner_api::Requirement>| {
            term.iter().any(|test| test.key == keys::POOL && test.operator == joiner_api::Operator::DoesNotExist)
        };
        if *refusal != Refusal::NoPool
            && (pod.spec.nodes.terms.is_empty() || !pod.spec.nodes.terms.iter().all(shuns_pools))
        {
            self.remind(
                Report::error("could not schedule pod")
                    .about_pod(pod)
                    .event("FailedScheduling")
                    .field("reason", refusal.code())
                    .detail(refusal),
            );
        }
    }

    pub(crate) fn draft_claim(&mut self, snapshot: &Snapshot, node: &PlannedNode, reason: &str) -> Option<Key> {
        let usable = &snapshot.pools[node.pool];
        let pool = self.cluster.pools.get(&usable.name.as_str().into())?.clone();
        let template = &pool.spec.template;
        let mut fingerprints: BTreeMap<u32, usize> = BTreeMap::new();
        node.pods.iter().for_each(|pod| *fingerprints.entry(snapshot.pods[*pod].fingerprint()).or_default() += 1);
        let dearest = node.alternatives.iter().map(|id| usable.catalog.offerings[*id].price).fold(0.0, f64::max);
        let mut annotations = template.metadata.annotations.clone().unwrap_or_default();
        annotations.extend([
            (keys::POOL_HASH.into(), pool_hash(&pool)),
            (keys::POOL_HASH_VERSION.into(), Template::HASH_VERSION.into()),
            (keys::MIN_VALUES_RELAXED.into(), node.min_values_relaxed.to_string()),
            (names::MAX_PRICE.into(), format!("{:.6}", dearest + 1e-6)),
            (names::PODS.into(), super::promises::write_counts(&fingerprints)),
        ]);
        if pool.spec.replicas.is_some() {
            let is_open = node
                .requirements
                .iter()
                .all(|test| test.key != keys::INSTANCE_TYPE || usable.requirements.contains(test));
            let is_capped = usable.headroom.iter().any(|(name, _)| name != "nodes");
            annotations.retain(|key, _| {
                key != keys::MIN_VALUES_RELAXED
                    && key != names::PODS
                    && (key != names::MAX_PRICE || !is_open || is_capped)
            });
        }
        if let Some(limits) = self.limits_in_force(&pool) {
            annotations.insert(names::LIMITS.into(), limits);
        }
        let (repriced, resized) = self.overlays.applied(&usable.name, &node.alternatives);
        let marks = [(keys::PRICE_OVERLAID, repriced), (keys::CAPACITY_OVERLAID, resized)];
        annotations
            .extend(marks.into_iter().filter(|(_, applies)| *applies).map(|(key, _)| (key.into(), "true".into())));
        let name = loop {
            let suffix: String =
                (0..5).map(|_| char::from(NAME_LETTERS[self.rng.usize(..NAME_LETTERS.len())])).collect();
            let name = format!("{}-{suffix}", usable.name.chars().take(57).collect::<String>().trim_end_matches('.'));
            if !self.cluster.claims.contains_key(&name.as_str().into()) {
                break name;
            }
        };
        let metadata = Meta {
            name,
            creation_timestamp: Some(self.now),
            labels: node.labels.clone(),
            annotations,
            finalizers: vec![keys::FINALIZER.into()],
            owner_references: vec![pool.metadata.as_owner("NodePool")],
            ..Meta::default()
        };
        let spec = ClaimSpec {
            requirements: node.requirements.clone(),
            node_class_ref: pool.class_ref().clone(),
            taints: template.spec.taints().to_vec(),
            startup_taints: template.spec.startup_taints().to_vec(),
            termination_grace_period: template.spec.termination_grace_period.clone(),
            expire_after: template.spec.expire_after.clone(),
            resources: ClaimResources { requests: node.requests.quantities() },
        };
        let key = Key::from(&metadata);
        self.provisioning.commits += 1;
        let priority = node.pods.iter().map(|pod| snapshot.pods[*pod].spec.priority).max();
        self.launches.progress.entry(key.clone()).or_default().priority = priority.unwrap_or(0);
        self.add_draft(NodeClaim { metadata, spec, ..NodeClaim::default() });
        let relaxed = node.min_values_relaxed.to_string();
        self.emit(count(
            "karpenter_nodeclaims_created_total",
            &[("reason", reason), ("nodepool", &usable.name), ("min_values_relaxed", &relaxed)],
        ));
        Some(key)
    }
}
