//! From a launched instance to a working node: registration, initialisation and tags.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Status, keys};
use joiner_model::{Key, Kind, Node, Resources, is_ephemeral};

use crate::agenda::{Task, minutes, seconds};
use crate::cloud::CloudCall;
use crate::report::{claim_label, count, some_of};
use crate::{Effect, Engine, Report, names};

pub const NOT_JOINED: &str = "the instance has not joined the cluster";
const REGISTRATION_TIMEOUT: Duration = minutes(15);
/// From registration.
pub const INITIALIZATION_TIMEOUT: Duration = minutes(15);
/// Kubernetes leaves pods on a node that is not Ready for as long.
const NOT_READY_PATIENCE: Duration = minutes(5);
const TAGGED: [&str; 2] = ["karpenter.k8s.aws/tagged", "compatibility.karpenter.k8s.aws/cluster-name-tagged"];

impl Engine {
    pub(super) fn start_up(&mut self, key: &Key, claim: &mut NodeClaim, news: &mut Vec<Effect>) {
        let node = self.cluster.node_of(claim).cloned();
        if !claim.is_registered() {
            self.register(key, claim, node.as_ref(), news);
        }
        if claim.is_registered() && !claim.is_initialized() {
            self.initialize(key, claim, node.as_ref(), news);
        } else if let Some(node) = node.filter(|_| claim.is_initialized()) {
            let mut next = Node::clone(&node);
            next.metadata.labels.insert(keys::CLASS.into(), claim.spec.node_class_ref.name.clone());
            self.save_node(&node, &next, Vec::new());
            self.learn_from_node(claim, &node);
            self.tag(key, claim);
        }
    }

    fn register(&mut self, key: &Key, claim: &mut NodeClaim, node: Option<&Arc<Node>>, news: &mut Vec<Effect>) {
        let Some(node) = node.filter(|_| claim.status.conditions.status("Registered") != Status::False) else {
            if self.cluster.nodes_with(&claim.status.provider_id).count() > 1 {
                claim.status.conditions.set(
                    &claim.metadata,
                    self.now,
                    "Registered",
                    Status::False,
                    "MultipleNodesFound",
                    "several nodes have its provider ID",
                );
            }
            if self.is_due(claim.metadata.created() + REGISTRATION_TIMEOUT, Task::Claim(key.clone())) {
                let advice =
                    "check its console output, user data, security groups and the node role's access to the cluster";
                self.fail(
                    claim,
                    "registration_timeout",
                    format!("{} did not join within 15 minutes; {advice}", claim.status.provider_id),
                );
            }
            return;
        };
        if claim.metadata.label(keys::PARTITION) == Some("") {
            return self.await_partition(key, claim);
        }
        let had_label = node.metadata.labels.contains_key(keys::REGISTERED);
        let mut synced = synced(claim, node);
        if synced != **node {
            self.begin_hold(key, claim, &mut synced);
        }
        let was_unguarded = !had_label && !node.taints.iter().any(|taint| taint.key == keys::UNREGISTERED_TAINT);
        let warning = Report::error("node joined without the unregistered taint")
            .about(Kind::NodeClaim, &claim.metadata)
            .event("UnregisteredTaintMissing");
        let warning = warning.detail(format!(
            "pods may have landed before its taints; have the user data set {}:NoExecute",
            keys::UNREGISTERED_TAINT
        ));
        if self.save_node(node, &synced, was_unguarded.then(|| warning.into()).into_iter().collect()) {
            return;
        }
        claim.status.node_name.clone_from(&node.metadata.name);
        claim.status.conditions.set_true(&claim.metadata, self.now, "Registered");
        news.push(progress("registered nodeclaim", claim).into());
        news.push(count(
            "karpenter_nodes_created_total",
            &[("nodepool", claim.pool()), ("zone", claim_label(claim, keys::ZONE))],
        ));
    }

    /// Pods that spread over partitions must not see the node before it has that label.
    fn await_partition(&mut self, key: &Key, claim: &mut NodeClaim) {
        match self.collector.instances.get(&claim.status.provider_id).and_then(|instance| instance.partition) {
            Some(partition) => drop(claim.metadata.labels.insert(keys::PARTITION.into(), partition.to_string())),
            None if self.now >= claim.metadata.created() + REGISTRATION_TIMEOUT => {
                self.fail(claim, "registration_timeout", "EC2 did not say in which partition its instance is".into());
            }
            None => {
                self.collect_soon();
                self.agenda.at(self.now + seconds(5), Task::Claim(key.clone()));
            }
        }
    }

    fn initialize(&mut self, key: &Key, claim: &mut NodeClaim, node: Option<&Arc<Node>>, news: &mut Vec<Effect>) {
        let blocker = node.map_or(Some(("NodeNotFound", "its node is gone".into())), |node| {
            initialization_blocker(claim, node).or_else(|| self.missing_devices(claim, node))
        });
        if let Some((reason, message)) = blocker {
            claim.status.conditions.set(
                &claim.metadata,
                claim.metadata.created(),
                "Initialized",
                Status::Unknown,
                reason,
                &message,
            );
            let registered = claim.status.conditions.true_since("Registered").unwrap_or(self.now);
            if self.is_due(registered + INITIALIZATION_TIMEOUT, Task::Claim(key.clone())) {
                self.abandon_uninitialized(
                    key,
                    claim,
                    node,
                    format!("its node did not become usable within 15 minutes: {message}"),
                );
            }
        } else if let Some(node) = node {
            let mut next = Node::clone(node);
            next.metadata.labels.insert(keys::INITIALIZED.into(), "true".into());
            if !self.save_node(node, &next, Vec::new()) {
                claim.status.conditions.set_true(&claim.metadata, self.now, "Initialized");
                news.push(progress("initialized nodeclaim", claim).into());
                if !self.writes.is_busy(Kind::NodeClaim, key) {
                    self.record_outcome(claim, Ok(()));
                }
            }
        }
    }

    fn missing_devices(&self, claim: &NodeClaim, node: &Node) -> Option<(&'static str, String)> {
        let drivers = claim.metadata.annotation(keys::DEVICE_DRIVERS).filter(|_| self.settings.features.devices)?;
        let devices = &self.cluster.supporting.devices;
        let driver = drivers
            .split(',')
            .find(|driver| !driver.is_empty() && !devices.has_published(driver, &node.metadata.name))?;
        Some(("DRADriverPoolsNotPublished", format!("the driver {driver} has not published the node's devices yet")))
    }

    /// A node that works for some pods is replaced like a drifted one, so that they have a place before it goes.
    fn abandon_uninitialized(&mut self, key: &Key, claim: &NodeClaim, node: Option<&Arc<Node>>, message: String) {
        let is_in_use = node.is_some_and(|node| {
            let changed = node.conditions.get("Ready").map(|ready| ready.last_transition_time);
            let is_alive = node.ready || changed.is_some_and(|changed| self.now < changed + NOT_READY_PATIENCE);
            is_alive && self.cluster.pods_on(&node.metadata.name).any(|pod| pod.is_reschedulable())
        });
        let is_protected = node.is_some_and(|node| node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true"));
        if !is_in_use && !is_protected {
            return self.fail(claim, "initialization_timeout", message);
        }
        if !claim.status.conditions.is_true("Drifted") && !self.writes.is_busy(Kind::NodeClaim, key) {
            self.record_outcome(claim, Err(format!("NodeClaim {key}: {message}")));
            self.provision_at_once();
        }
        self.remind(
            Report::error("node is not initialized")
                .about(Kind::NodeClaim, &claim.metadata)
                .event("FailedStartup")
                .detail(message),
        );
        self.agenda.at(self.now + minutes(1), Task::Claim(key.clone()));
    }

    fn tag(&mut self, key: &Key, claim: &NodeClaim) {
        if TAGGED.iter().all(|name| claim.metadata.annotations.contains_key(*name)) {
            self.terminations.tagging.remove(key);
            return;
        }
        match self.terminations.tagging.get(key).copied() {
            Some(None) => {
                let mut next = claim.clone();
                next.metadata.annotations.extend(TAGGED.map(|name| (name.to_owned(), "true".to_owned())));
                self.save_claim(claim, &next, Vec::new());
            }
            Some(Some(retry)) if !self.is_due(retry, Task::Claim(key.clone())) => {}
            _ => {
                self.terminations.tagging.insert(key.clone(), Some(self.now + seconds(60)));
                self.agenda.at(self.now + seconds(60), Task::Claim(key.clone()));
                let (provider_id, node, key) =
                    (claim.status.provider_id.clone(), claim.status.node_name.clone(), key.clone());
                self.ask_cloud(CloudCall::Tag { provider_id, node, claim: key.to_string() }, move |engine, result| {
                    if let (Ok(_), Some(state)) = (result, engine.terminations.tagging.get_mut(&key)) {
                        *state = None;
                        engine.agenda.now(Task::Claim(key));
                    }
                });
            }
        }
    }
}

/// The node with all that its claim says it should have.
fn synced(claim: &NodeClaim, node: &Node) -> Node {
    let mut next = node.clone();
    let meta = &mut next.metadata;
    if meta.labels.insert(keys::REGISTERED.into(), "true".into()).is_some() && meta.has_finalizer(keys::FINALIZER) {
        return node.clone();
    }
    if !meta.has_finalizer(keys::FINALIZER) && !meta.is_deleting() {
        meta.finalizers.push(keys::FINALIZER.into());
    }
    meta.owner_references.retain(|owner| owner.uid != claim.metadata.uid);
    meta.owner_references.push(claim.metadata.as_owner("NodeClaim"));
    meta.labels.extend(claim.metadata.labels.clone());
    let is_bookkeeping = |key: &str| [names::LAUNCH, names::PODS, names::MAX_PRICE, names::LIMITS].contains(&key);
    meta.annotations.extend(claim.metadata.annotations.clone().into_iter().filter(|(key, _)| !is_bookkeeping(key)));
    let syncs_taints = meta.label(keys::DO_NOT_SYNC_TAINTS) != Some("true");
    let wanted = claim.spec.taints.iter().chain(&claim.spec.startup_taints).filter(|_| syncs_taints);
    next.taints.extend(wanted.filter(|taint| !node.taints.iter().any(|present| present.same_as(taint))).cloned());
    next.taints.retain(|taint| taint.key != keys::UNREGISTERED_TAINT);
    next
}

fn progress(message: &'static str, claim: &NodeClaim) -> Report {
    Report::info(message)
        .about(Kind::NodeClaim, &claim.metadata)
        .field("provider-id", &claim.status.provider_id)
        .field("Node", &claim.status.node_name)
}

fn initialization_blocker(claim: &NodeClaim, node: &Node) -> Option<(&'static str, String)> {
    let startup: Vec<_> = node
        .taints
        .iter()
        .filter(|taint| claim.spec.startup_taints.iter().any(|listed| listed.same_as(taint)))
        .collect();
    let ephemeral: Vec<_> = node.taints.iter().filter(|taint| is_ephemeral(taint)).collect();
    let requests = Resources::from(&claim.spec.resources.requests);
    if !node.ready {
        Some(("NodeNotReady", "the node is not Ready".into()))
    } else if !startup.is_empty() {
        Some(("StartupTaintsExist", format!("waiting for the startup taints {} to be lifted", some_of(startup))))
    } else if !ephemeral.is_empty() {
        Some(("KnownEphemeralTaintsExist", format!("waiting for the taints {} to be lifted", some_of(ephemeral))))
    } else {
        let (missing, _) = requests.iter().find(|(name, _)| node.allocatable.get(name) == 0)?;
        Some(("ResourceNotRegistered", format!("the node offers no {missing} yet; is its device plugin running?")))
    }
}
