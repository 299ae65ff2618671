//! CapacityBuffers: room that is kept for pods which do not exist yet.
//!
//! Each *unit* of a buffer is a pod that exists only here. Units have a pass of their own, after that of the real pods,
//! which never see them: so a real pod takes a unit's room, and the unit is what needs a new node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{BufferSpec, CapacityBuffer, ScalableRef, Status, Time};
use joiner_model::{Key, Kind, Object, Owner, Phase, Placement, Plan, Pod, PodTemplate, Resources, Snapshot};

use crate::agenda::{Task, minutes, seconds};
use crate::protocol::{Product, Work};
use crate::provision::futile_pause_end;
use crate::{Engine, KubeCall, KubeReply, Report};

/// A slip in `replicas` must not exhaust the controller's memory.
const MAX_UNITS: usize = 10_000;
const FITS: &str = "FitsExistingCapacity";

/// A reason and a message.
type Verdict = (&'static str, String);
type Resolution = Result<Arc<PodTemplate>, Verdict>;

#[derive(Default)]
pub struct Buffers {
    states: BTreeMap<Key, BufferState>,
    /// By host: the units that the last pass left there.
    held: BTreeMap<String, Vec<Arc<Pod>>>,
    next_pass: Option<Time>,
    last_pass: Time,
}

#[derive(Default)]
struct BufferState {
    /// The last answer about a workload, and when to ask again.
    workload: Option<(ScalableRef, Resolution)>,
    next_read: Time,
    units: Vec<Arc<Pod>>,
    /// `None` until a pass has seen these units.
    verdict: Option<Verdict>,
    /// How often in a row a node that was launched for its units could not hold one, and when that last happened.
    futile_launches: u32,
    last_futile_launch: Time,
}

impl BufferState {
    /// Until when no node is launched for its units.
    fn paused_until(&self) -> Time {
        futile_pause_end(self.futile_launches, self.last_futile_launch)
    }
}

impl Buffers {
    pub fn on(&self, host: &str) -> &[Arc<Pod>] {
        self.held.get(host).map_or(&[], Vec::as_slice)
    }

    pub fn hold(&mut self, host: &str, unit: Arc<Pod>) {
        self.held.entry(host.into()).or_default().push(unit);
    }

    pub fn forget_futile_launches(&mut self) {
        for state in self.states.values_mut() {
            state.futile_launches = 0;
        }
    }

    pub fn units(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.states.values().flat_map(|state| &state.units)
    }
}

/// The larger of the two sizes, within the limits; with neither, as many as the limits allow.
fn unit_count(spec: &BufferSpec, replicas: usize, requests: &Resources) -> usize {
    let percentage = spec.percentage.filter(|_| spec.scalable_ref.is_some());
    let relative = percentage.map(|percent| replicas.saturating_mul(percent.max(0) as usize).div_ceil(100));
    let wanted = spec.replicas.map(|count| count.max(0) as usize).max(relative);
    let allowed =
        spec.limits.iter().filter_map(|(name, most)| Resources::amount(name, *most).checked_div(requests.get(name)));
    wanted.into_iter().chain(allowed.map(|count| count as usize)).min().unwrap_or(0).min(MAX_UNITS)
}

/// The buffer that a unit belongs to.
fn buffer_of(unit: &Pod) -> Key {
    Key::new(unit.key.namespace(), unit.key.name().split('#').next().unwrap_or_default())
}

fn is_readable(workload: &ScalableRef) -> bool {
    ["Deployment", "StatefulSet", "ReplicaSet"].contains(&&*workload.kind)
        && ["apps", ""].contains(&workload.api_group.as_deref().unwrap_or_default())
        && joiner_api::keys::is_object_name(&workload.name)
}

impl Engine {
    /// Whether some node may hold units that are not known yet.
    pub(crate) fn buffers_are_unsettled(&self) -> bool {
        let is_settled = |key: &Key| self.buffers.states.get(key).is_some_and(|state| state.verdict.is_some());
        !self.settings.is_shadow && !self.cluster.buffers.keys().all(is_settled)
    }

    /// They stay under the claim's name until a pass has seen its node.
    pub(crate) fn units_on<'a>(&'a self, claim: &'a joiner_api::NodeClaim) -> impl Iterator<Item = &'a Arc<Pod>> {
        let own = Some(&claim.metadata.name).filter(|name| **name != claim.status.node_name);
        own.into_iter().chain([&claim.status.node_name]).flat_map(|name| self.buffers.on(name))
    }

    pub(crate) fn review_buffers_soon(&mut self) {
        if !self.buffers.states.is_empty() {
            let soon = (self.now + self.settings.batch_idle).max(self.buffers.last_pass + seconds(3));
            let due = *self.buffers.next_pass.insert(self.buffers.next_pass.map_or(soon, |next| next.min(soon)));
            self.agenda.at(due, Task::Units);
        }
    }

    pub(crate) fn note_workload(&mut self, buffer: &Key, workload: ScalableRef, found: Option<Arc<PodTemplate>>) {
        let missing =
            || ("ScalableRefNotFound", format!("spec.scalableRef: there is no {} {}", workload.kind, workload.name));
        let resolution = found.ok_or_else(missing);
        self.buffers.states.entry(buffer.clone()).or_default().workload = Some((workload, resolution));
    }

    fn read_workload(&mut self, key: &Key, workload: &ScalableRef) {
        let state = self.buffers.states.entry(key.clone()).or_default();
        let is_new = state.workload.take_if(|(known, _)| known != workload).is_some();
        if !is_new && state.next_read > self.now {
            return self.agenda.at(state.next_read, Task::Buffer(key.clone()));
        }
        state.next_read = self.now + seconds(30);
        let call = KubeCall::ReadTemplate {
            plural: workload.kind.to_lowercase() + "s",
            key: Key::new(key.namespace(), &workload.name),
        };
        let (key, workload) = (key.clone(), workload.clone());
        self.ask_kube(call, move |engine, reply| {
            engine.agenda.now(Task::Buffer(key.clone()));
            let Some(state) = engine.buffers.states.get_mut(&key) else { return };
            let failure = match reply {
                KubeReply::Rejected { code: 404, .. } => return engine.note_workload(&key, workload, None),
                KubeReply::Done(mut found) if matches!(found[..], [(_, Object::Template(_))]) => {
                    let Some((_, Object::Template(template))) = found.pop() else { return };
                    return engine.note_workload(&key, workload, Some(template));
                }
                KubeReply::Rejected { message, .. } | KubeReply::Unknown(message) => message,
                _ => "its pod template cannot be read".into(),
            };
            // The last answer stands meanwhile, so that a passing failure costs no node.
            state.next_read = engine.now + seconds(5);
            state.workload.get_or_insert((workload, Err(("ResolutionFailed", format!("spec.scalableRef: {failure}")))));
        });
    }

    /// `None` while its workload is being read.
    fn resolve(&self, key: &Key, spec: &BufferSpec) -> Option<Resolution> {
        let failed = |message: &str| Some(Err(("ResolutionFailed", message.into())));
        match (&spec.pod_template_ref, &spec.scalable_ref) {
            (Some(own), _) => {
                let found = self.cluster.supporting.templates.get(&Key::new(key.namespace(), &own.name)).cloned();
                Some(found.ok_or((
                    "PodTemplateNotFound",
                    format!("spec.podTemplateRef: there is no PodTemplate {}", own.name),
                )))
            }
            (None, Some(workload)) if is_readable(workload) => {
                let (known, resolution) = self.buffers.states.get(key)?.workload.as_ref()?;
                (known == workload).then(|| resolution.clone())
            }
            (None, Some(_)) => {
                failed("spec.scalableRef: name a Deployment, StatefulSet or ReplicaSet of the group apps")
            }
            (None, None) => failed("spec: set podTemplateRef or scalableRef"),
        }
    }

    /// Brings the buffer's units up to date.
    pub(crate) fn make_units(&mut self, key: &Key, spec: &BufferSpec) -> Option<Resolution> {
        let resolution = self.resolve(key, spec)?;
        let mut units = Vec::new();
        if let Ok(template) = &resolution {
            let mut pod = template.pod(self.cluster.supporting.limit_ranges_in(key.namespace()));
            Arc::make_mut(&mut pod.spec).priority = i32::MIN;
            (pod.owner, pod.phase, pod.node, pod.volumes, pod.do_not_disrupt) =
                (Owner::Buffer, Phase::Unschedulable, None, Vec::new(), None);
            units.extend((0..unit_count(spec, template.replicas, &pod.spec.requests)).map(|ordinal| {
                let name = format!("{key}#{ordinal}");
                Arc::new(Pod { key: name.as_str().into(), uid: name.into(), ..pod.clone() })
            }));
        }
        let state = self.buffers.states.entry(key.clone()).or_default();
        if state.units != units || state.verdict.is_none() {
            (state.units, state.verdict) = (units, None);
            self.review_buffers_soon();
        }
        Some(resolution)
    }

    pub(crate) fn tend_buffer(&mut self, key: &Key) {
        let Some(buffer) = self.cluster.buffers.get(key).cloned() else {
            self.buffers.states.remove(key);
            self.buffers.held.values_mut().for_each(|units| units.retain(|unit| buffer_of(unit) != *key));
            return self.cluster_changed();
        };
        if let Some(workload) = buffer.spec.scalable_ref.as_ref().filter(|workload| is_readable(workload)) {
            self.read_workload(key, workload);
        }
        if let Some(resolution) = self.make_units(key, &buffer.spec) {
            self.describe_buffer(key, &buffer, &resolution);
        }
    }

    fn describe_buffer(&mut self, key: &Key, buffer: &CapacityBuffer, resolution: &Resolution) {
        let (meta, state, mut status) = (&buffer.metadata, &self.buffers.states[key], buffer.status.clone());
        status.provisioning_strategy.clone_from(&buffer.spec.provisioning_strategy);
        status.pod_template_ref = buffer.spec.pod_template_ref.clone().filter(|_| resolution.is_ok());
        status.pod_template_generation =
            status.pod_template_ref.as_ref().and(resolution.as_ref().ok()).map(|own| own.generation);
        status.replicas = resolution.is_ok().then_some(state.units.len() as i32);
        let note = if state.units.len() == MAX_UNITS {
            format!("no buffer has more than {MAX_UNITS} units")
        } else {
            String::new()
        };
        let (ready, provisioning) = match resolution {
            Err(verdict) => (verdict.clone(), Some(("NotReadyForProvisioning", verdict.1.clone()))),
            Ok(_) if state.units.is_empty() => {
                (("Resolved", note), Some(("BufferEmpty", "it comes to no units".into())))
            }
            Ok(_) => (("Resolved", note), state.verdict.clone()),
        };
        for (kind, verdict) in [("ReadyForProvisioning", Some(ready)), ("Provisioning", provisioning)] {
            let Some((reason, message)) = verdict else { continue };
            let truth = if ["Resolved", FITS].contains(&reason) { Status::True } else { Status::False };
            status.conditions.set(meta, self.now, kind, truth, reason, &message);
        }
        self.save(Kind::CapacityBuffer, (meta, &buffer.status), (meta, &status), Vec::new());
    }

    pub(crate) fn place_units(&mut self) {
        let Some(due) = self.buffers.next_pass.filter(|due| self.is_due(*due, Task::Units)) else { return };
        if self.provisioning.is_busy(self.now > due + 2 * self.settings.batch_max) || self.classes_are_loading() {
            return self.agenda.at(self.now + seconds(1) / 2, Task::Units);
        }
        (self.buffers.next_pass, self.buffers.last_pass) = (Some(self.now + seconds(30)), self.now);
        self.agenda.at(self.now + seconds(30), Task::Units);
        let mut snapshot = self.snapshot(Vec::new());
        let kept = self.keep_units(&mut snapshot);
        snapshot.pods = self.buffers.units().filter(|unit| !kept.contains(&unit.key)).cloned().collect();
        // What a limit has left is for the real pods that it holds back.
        snapshot.pools.retain(|pool| !self.provisioning.is_at_limit || pool.headroom.is_empty());
        let (basis, seen) = (self.plan_basis(), self.buffers.units().cloned().collect::<Vec<_>>());
        self.compute(Work::Solve(Arc::new(snapshot), self.settings.solver), move |engine, product| match product {
            Product::Plan(snapshot, plan) if engine.plan_basis() == basis && engine.buffers.units().eq(&seen) => {
                engine.commit_units(&snapshot, &plan);
            }
            _ => engine.review_buffers_soon(),
        });
    }

    /// A unit stays where it is while it fits, since a fresh solve might not find the same packing. One with rules on
    /// other pods is placed anew.
    fn keep_units(&self, snapshot: &mut Snapshot) -> BTreeSet<Key> {
        let current: BTreeMap<&Key, &Arc<Pod>> = self.buffers.units().map(|unit| (&unit.key, unit)).collect();
        let mut kept = BTreeSet::new();
        for host in snapshot.hosts.iter_mut().filter(|host| !host.closed) {
            let mut units: Vec<Arc<Pod>> = self.buffers.on(&host.name).to_vec();
            if let Some(claim) = self.claim_of_host(&host.name).filter(|claim| claim.metadata.name != host.name) {
                units.extend_from_slice(self.buffers.on(&claim.metadata.name));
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

    /// Counts a launch against a buffer if its unit needs a new node again, though no pod has taken its room.
    fn note_futile_launches(&mut self, snapshot: &Snapshot, plan: &Plan, before: &BTreeMap<String, Vec<Arc<Pod>>>) {
        let homeless: BTreeSet<&Key> =
            plan.nodes.iter().flat_map(|node| &node.pods).map(|unit| &snapshot.pods[*unit].key).collect();
        for (host, units) in before {
            let Some(claim) = self.claim_of_host(host).filter(|claim| claim.is_launched() && self.is_staying(claim))
            else {
                continue;
            };
            let node = self.cluster.node_of(claim).map_or("", |node| &node.metadata.name);
            if self.cluster.pods_on(node).any(|pod| pod.is_reschedulable()) {
                continue;
            }
            let launched = claim.metadata.created();
            for unit in units.iter().filter(|unit| homeless.contains(&unit.key)) {
                let Some(state) = self.buffers.states.get_mut(&buffer_of(unit)) else { continue };
                // The nodes of one plan fail together, and count once.
                if state.last_futile_launch < launched + seconds(1) {
                    let is_recent = self.now < state.last_futile_launch + minutes(60);
                    state.futile_launches = if is_recent { state.futile_launches + 1 } else { 1 };
                    state.last_futile_launch = self.now;
                }
            }
        }
    }

    fn commit_units(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let before = std::mem::take(&mut self.buffers.held);
        for host in &snapshot.hosts {
            host.pods
                .iter()
                .filter(|pod| pod.is_buffer_unit())
                .for_each(|unit| self.buffers.hold(&host.name, unit.clone()));
        }
        let mut claims = Vec::new();
        self.note_futile_launches(snapshot, plan, &before);
        let paused_until = |engine: &Self, unit: &Pod| {
            engine
                .buffers
                .states
                .get(&buffer_of(unit))
                .map(BufferState::paused_until)
                .filter(|until| engine.now < *until)
        };
        for node in &plan.nodes {
            if node.pods.iter().all(|unit| paused_until(self, &snapshot.pods[*unit]).is_some()) {
                claims.push(None);
                continue;
            }
            self.note_launch_for(node.pods.iter().map(|pod| &snapshot.pods[*pod]), node.price);
            claims.push(self.draft_claim(snapshot, node, "provisioned"));
        }
        if claims.iter().any(Option::is_some) {
            self.emit(Report::info("launching for buffers").detail(format!(
                "{} node(s), {:.4} USD an hour",
                claims.iter().flatten().count(),
                plan.price()
            )));
        }
        let mut short: BTreeMap<Key, String> = BTreeMap::new();
        for (unit, placement) in snapshot.pods.iter().zip(&plan.placements) {
            match *placement {
                Placement::Host(host) => self.buffers.hold(&snapshot.hosts[host].name, unit.clone()),
                Placement::New(node) => {
                    claims[node].iter().for_each(|claim| self.buffers.hold(claim.name(), unit.clone()));
                    let message = match paused_until(self, unit) {
                        Some(until) => {
                            format!("the last nodes launched for it were of no use, so no more are before {until}")
                        }
                        None => "nodes are being launched for it".into(),
                    };
                    short.entry(buffer_of(unit)).or_insert(message);
                }
                Placement::Refused(why) => {
                    drop(short.insert(buffer_of(unit), format!("a unit gets no node: {}", plan.refusals[why])))
                }
            }
        }
        let was_unsettled = self.buffers_are_unsettled();
        for (key, state) in self.buffers.states.iter_mut() {
            let is_unread = state.workload.is_none()
                && state.next_read > Time::default()
                && state.verdict.is_none()
                && state.units.is_empty();
            let verdict = short.remove(key).map_or((FITS, String::new()), |message| ("RequiresNewCapacity", message));
            state.verdict = Some(verdict).filter(|_| {
                !is_unread || self.cluster.buffers.get(key).is_some_and(|own| own.spec.scalable_ref.is_none())
            });
            self.agenda.now(Task::Buffer(key.clone()));
        }
        if was_unsettled || before != self.buffers.held {
            self.cluster_changed();
        }
    }
}
