//! Wakes the tasks that an object concerns, some after a short delay that lets changes gather. `actions::observe` calls
//! it for each change.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::NodeClaim;
use joiner_api::unknown::ALL_FIELDS_KNOWN;
use joiner_model::{Key, Kind, Object};

use crate::names;
use crate::objects::provisioning_requests::request_of;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::time::seconds;
use crate::view::View;

fn has_or_had_unknown_fields(object: &Object) -> bool {
    object.metadata().is_some_and(|meta| !meta.unknown_fields.is_empty())
        || object.conditions().is_some_and(|conditions| conditions.get(ALL_FIELDS_KNOWN).is_some())
}

impl Outbox {
    /// Enqueues the tasks that act on an object, or wait for it.
    pub fn enqueue_for(&mut self, kind: Kind, key: &Key, view: View) {
        let cluster = view.cluster;
        if kind.is_custom_resource()
            && cluster.whole(kind, key).is_some_and(|object| has_or_had_unknown_fields(&object))
        {
            self.enqueue(Task::UnknownFields(kind, key.clone()));
        }
        match kind {
            Kind::Pod => {
                let node = cluster.pods().get(key).and_then(|pod| cluster.node_of_pod(pod));
                if let Some(node) = node.filter(|node| node.metadata.is_deleting() || names::is_held(node)) {
                    self.enqueue(Task::node(node));
                }
            }
            Kind::Node => {
                self.enqueue(Task::Node(key.clone()));
                if let Some(node) = cluster.nodes().get(key) {
                    self.enqueue_claims(cluster.claims_with(&node.provider_id));
                }
            }
            Kind::NodeClaim => self.enqueue_for_claim(key, view),
            Kind::NodePool => self.enqueue(Task::Pool(key.clone())),
            Kind::NodeClass(_) => self.enqueue(Task::Class(key.clone())),
            Kind::NodeOverlay => self.enqueue(Task::Overlay(key.clone())),
            Kind::CapacityBuffer => self.enqueue(Task::Buffer(key.clone())),
            Kind::ProvisioningRequest => self.enqueue(Task::ProvisioningRequest(key.clone())),
            Kind::VolumeAttachment => {
                if let Some(attachment) = cluster.supporting().attachments.get(key) {
                    self.enqueue(Task::Node(attachment.node.as_str().into()));
                }
            }
            Kind::PodTemplate => {
                for buffer in cluster.buffers().keys().filter(|buffer| buffer.namespace() == key.namespace()) {
                    self.enqueue(Task::Buffer(buffer.clone()));
                }
            }
            Kind::ResourceSlice => {
                self.enqueue_claims(cluster.claims().values().filter(|claim| !claim.is_initialized()));
                self.cluster_changed(view);
            }
            Kind::DaemonSet => {
                for pool in cluster.pools().values().filter(|pool| PoolOptions::of(pool).replaces_for_daemons) {
                    self.enqueue_claims(cluster.claims_in(&pool.metadata.name));
                }
                self.cluster_changed(view);
            }
            Kind::Namespace | Kind::PodDisruptionBudget | Kind::ResourceClaim => self.cluster_changed(view),
            _ => {}
        }
    }

    /// Enqueues the tasks of a claim and of its node, and the launch if the claim awaits one.
    pub fn enqueue_for_claim(&mut self, key: &Key, view: View) {
        self.enqueue(Task::Claim(key.clone()));
        let Some(claim) = view.cluster.claims().get(key) else { return };
        for node in view.cluster.nodes_with(&claim.status.provider_id) {
            self.enqueue(Task::node(node));
        }
        if !claim.is_launched() {
            self.enqueue(Task::Launch);
        }
        // A request goes through all of its claims, which change by the hundred.
        if let Some(request) = request_of(claim) {
            self.enqueue_after(seconds(1), Task::ProvisioningRequest(request));
        }
    }

    pub fn enqueue_for_all_claims(&mut self, view: View) {
        for key in view.cluster.claims().keys() {
            self.enqueue_for_claim(key, view);
        }
    }

    pub fn enqueue_claims<'a>(&mut self, claims: impl Iterator<Item = &'a Arc<NodeClaim>>) {
        for claim in claims {
            self.enqueue(Task::claim(claim));
        }
    }

    /// What a pool's status shows may change by the hundred.
    pub fn update_pool_soon(&mut self, pool: &str) {
        self.enqueue_after(seconds(1), Task::Pool(pool.into()));
    }

    /// Each update reads all of the pool's claims, so in a large cluster it waits for more of them to change.
    pub fn update_pool_usage_soon(&mut self, pool: &str, view: View) {
        self.enqueue_after((view.rest_between_passes() / 2).max(seconds(1)), Task::Pool(pool.into()));
    }

    pub fn exclusions_changed(&mut self, pool: &str) {
        self.enqueue(Task::Exclusions);
        self.enqueue(Task::Launch);
        self.update_pool_soon(pool);
    }

    /// Each review reads all of the pool's nodes, so in a large cluster it waits for more changes.
    pub fn review_corrections_soon(&mut self, pool: &str, view: View) {
        let pause = Duration::from_millis(200 + view.cluster.nodes().len() as u64);
        self.enqueue_after(pause, Task::Corrections(pool.into()));
    }

    /// Steering goes through all the claims that have assigned pods, so with many of them it waits for more changes.
    pub fn steer_after_node_change(&mut self, view: View) {
        let pause = Duration::from_millis(view.in_flight.assignments.claims().len() as u64 / 8);
        self.enqueue_after(pause, Task::Steer);
    }

    pub fn steer_after_nomination(&mut self) {
        self.enqueue_after(Duration::from_millis(100), Task::Steer);
    }
}
