//! Works out the units that each CapacityBuffer should have, and where they are. `controllers::buffers` acts on that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{BufferSpec, NodeClaim, ScalableRef};
use joiner_model::{Key, Owner, Phase, Pod, PodTemplate, Resources, Snapshot};

use crate::names;
use crate::report::Problem;
use crate::state::in_flight::buffers::Resolution;
use crate::view::View;

/// A typo in `replicas` must not exhaust the controller's memory.
pub const MAX_UNITS: usize = 10_000;

/// A buffer has the larger of its two sizes, within its limits. With neither size, it has as many units as the limits
/// allow.
fn unit_count(spec: &BufferSpec, replicas: usize, requests: &Resources) -> usize {
    let percentage = spec.percentage.filter(|_| spec.scalable_ref.is_some());
    let relative = percentage.map(|percent| replicas.saturating_mul(percent.max(0) as usize).div_ceil(100));
    let wanted = spec.replicas.map(|count| count.max(0) as usize).max(relative);
    let allowed =
        spec.limits.iter().filter_map(|(name, max)| Resources::amount(name, *max).checked_div(requests.get(name)));
    wanted.into_iter().chain(allowed.map(|count| count as usize)).min().unwrap_or(0).min(MAX_UNITS)
}

/// Whether Joiner can read a pod template from this kind of workload.
pub fn is_readable(workload: &ScalableRef) -> bool {
    ["Deployment", "StatefulSet", "ReplicaSet"].contains(&&*workload.kind)
        && ["apps", ""].contains(&workload.api_group.as_deref().unwrap_or_default())
        && joiner_api::keys::is_object_name(&workload.name)
}

impl<'a> View<'a> {
    /// Whether some node may hold units that are not known yet.
    pub fn buffers_are_unsettled(&self) -> bool {
        let is_settled = |key: &Key| self.in_flight.buffers.get(key).is_some_and(|state| state.verdict().is_some());
        !self.settings.is_shadow && !self.cluster.buffers().keys().all(is_settled)
    }

    /// Units stay under the claim's name until a pass has seen its node.
    pub fn units_on(&self, claim: &NodeClaim) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        let buffers = &self.in_flight.buffers;
        let (name, node) = (&claim.metadata.name, &claim.status.node_name);
        let under_claim = if name == node { &[] } else { buffers.on(name) };
        under_claim.iter().chain(buffers.on(node))
    }

    /// The buffer's pod template. It is `None` while the buffer's workload is being read.
    pub fn resolve_buffer(&self, key: &Key, spec: &BufferSpec) -> Option<Resolution> {
        let failed = |message: &str| Some(Err(Problem::new("ResolutionFailed", message)));
        match (&spec.pod_template_ref, &spec.scalable_ref) {
            (Some(own), _) => {
                let found = self.cluster.supporting().templates.get(&Key::new(key.namespace(), &own.name)).cloned();
                let message = format!("spec.podTemplateRef: there is no PodTemplate {}", own.name);
                Some(found.ok_or(Problem::new("PodTemplateNotFound", message)))
            }
            (None, Some(workload)) if is_readable(workload) => {
                self.in_flight.buffers.get(key)?.resolution_of(workload).cloned()
            }
            (None, Some(_)) => {
                failed("spec.scalableRef: name a Deployment, StatefulSet or ReplicaSet of the group apps")
            }
            (None, None) => failed("spec: set podTemplateRef or scalableRef"),
        }
    }

    pub fn units_of(&self, key: &Key, spec: &BufferSpec, template: &PodTemplate) -> Vec<Arc<Pod>> {
        let admitted = template.pod(self.cluster.supporting().limit_ranges_in(key.namespace()));
        let mut pod = Pod {
            owner: Owner::Buffer,
            phase: Phase::Unschedulable,
            node: None,
            volumes: Vec::new(),
            ephemeral_volumes: Box::default(),
            do_not_disrupt: None,
            ..admitted
        };
        Arc::make_mut(&mut pod.spec).priority = i32::MIN;
        let unit = |ordinal| {
            let name = format!("{key}#{ordinal}");
            Arc::new(Pod { key: name.as_str().into(), uid: name.into(), ..pod.clone() })
        };
        (0..unit_count(spec, template.replicas, &pod.spec.requests)).map(unit).collect()
    }

    /// A snapshot whose pods are the units that need a place.
    pub fn unit_snapshot(&self) -> Snapshot {
        let mut snapshot = self.snapshot(Vec::new());
        self.discount_failing_zones_for_units(&mut snapshot);
        for host in &mut snapshot.hosts {
            self.overlook_new_taints(host);
            // The node of a command that has been called off is about to lose this taint.
            if self.claim_of_host(&host.name).is_some() {
                host.taints.retain(|taint| *taint != names::disrupted_taint());
            }
        }
        let kept = self.keep_units(&mut snapshot);
        snapshot.pods = self.in_flight.buffers.units().filter(|unit| !kept.contains(&unit.key)).cloned().collect();
        snapshot.may_defer_nodes = self.may_defer_nodes(&snapshot);
        // What a limit has left is for the real pods that it holds back.
        if self.in_flight.passes.last().is_at_limit {
            snapshot.pools.retain(|pool| pool.headroom.is_empty());
        }
        snapshot
    }

    /// Puts each unit back on its host while it fits, since a fresh solve might not find the same packing. A unit with
    /// rules about other pods is placed anew. Returns the units that were kept.
    fn keep_units(&self, snapshot: &mut Snapshot) -> BTreeSet<Key> {
        let current: BTreeMap<&Key, &Arc<Pod>> = self.in_flight.buffers.units().map(|unit| (&unit.key, unit)).collect();
        let mut kept = BTreeSet::new();
        for host in snapshot.hosts.iter_mut().filter(|host| !host.closed) {
            let mut units: Vec<Arc<Pod>> = self.in_flight.buffers.on(&host.name).to_vec();
            if let Some(claim) = self.claim_of_host(&host.name).filter(|claim| claim.metadata.name != host.name) {
                units.extend_from_slice(self.in_flight.buffers.on(&claim.metadata.name));
            }
            let awaited = snapshot.daemons.iter().filter(|daemon| host.awaits(daemon));
            let mut load: Resources = host.pods.iter().chain(awaited).map(|pod| &pod.spec.requests).sum();
            for unit in units {
                let spec = &unit.spec;
                let is_plain = spec.spreads.is_empty()
                    && spec.affinity.is_empty()
                    && spec.anti_affinity.is_empty()
                    && spec.ports.is_empty();
                load += &spec.requests;
                if is_plain
                    && current.get(&unit.key) == Some(&&unit)
                    && host.admits(&unit)
                    && load.fits_in(&host.allocatable)
                {
                    kept.insert(unit.key.clone());
                    host.pods.push(unit);
                }
            }
        }
        kept
    }
}
