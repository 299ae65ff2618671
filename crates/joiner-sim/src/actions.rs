//! Carries out each [`Action`] of a scenario's timeline, mostly by calling the module that models it.

use std::sync::Arc;

use joiner_api::aws::AWS;
use joiner_api::{Ec2NodeClass, NodePool, keys};
use joiner_engine::names;
use joiner_model::{Key, Kind, Object};
use serde_json::{Value, json};

use crate::invariants::Checker;
use crate::world::World;
use crate::{Action, merge};

impl World {
    pub fn act(&mut self, action: Action) {
        let now = self.store.now;
        self.reconcile_soon();
        match action {
            Action::Scale { workload, replicas } => {
                for each in self.replicas.iter_mut().filter(|each| each.workload.template.key == workload) {
                    each.workload.replicas = replicas;
                }
            }
            Action::Rollout(workload) => self.begin_rollout(&workload),
            Action::StartJob { template, pods, runs_for } => self.start_job(&template, pods, runs_for),
            Action::QueueJob { template, pods, runs_for, parameters } => {
                self.queue_job(&template, pods, runs_for, &parameters)
            }
            Action::ApplyPool(pool) => self.apply_pool(&pool),
            Action::DeletePool(name) => drop(self.store.delete(Kind::NodePool, &name.as_str().into())),
            Action::Apply(manifests) => self.apply(&manifests),
            Action::Rebalance(count) => self.recommend_rebalance(count),
            Action::BreakNodes(count) => self.break_nodes(count),
            Action::GpuError(xid) => self.report_gpu_error(xid),
            Action::Cloud(cloud_faults) => self.aws.account().cloud_faults = cloud_faults,
            Action::Nodes(node_faults) => self.node_faults = node_faults,
            Action::NewImage => self.pin_new_image(None),
            Action::BadImage(fault) => self.pin_new_image(Some(fault)),
            Action::RevertImage => self.revert_image(),
            Action::PublishImage(fault) => self.publish_image(fault),
            Action::DeregisterFirstImages => self.aws.account().lacks_first_images = true,
            Action::LoseInstance => {
                let Some(id) = self.rng.choice(self.node_of_instance.keys()).cloned() else { return };
                self.reclaim(&id);
            }
            Action::SpotWarnings(count) => self.warn_spot_instances(count),
            Action::FailStatusChecks(count) => self.fail_status_checks(count),
            Action::Message(body) => self.send_message(body),
            Action::Reserve(all) => self.aws.account().reserve(all),
            Action::EditClasses(patch) => self.edit_all(Kind::NodeClass(&AWS), &patch),
            Action::Edit(kind, key, patch) if key.name().is_empty() => self.edit_all(kind, &patch),
            Action::Edit(kind, key, patch) => self.edit(kind, &key, &patch),
            Action::Put(kind, key, object) => self.store.set(kind, &key, object),
            Action::SickDevice { lasts } => self.sicken_device(lasts),
            Action::StaleAttachment => self.leave_stale_attachments(),
            Action::DeleteNode => {
                if let Some(first) = self.store.keys(Kind::Node).first() {
                    self.store.delete(Kind::Node, first);
                }
            }
            Action::UnreadyPods { workload, count } => self.make_unready(&workload, count),
            Action::LoseClaims => {
                self.check(Checker::see_loss_of_claims);
                for key in self.store.keys(Kind::NodeClaim) {
                    self.store.set(Kind::NodeClaim, &key, None);
                }
            }
            Action::Pause(is_on) => {
                let patch = json!({"metadata": {"labels": {names::PAUSED: is_on.to_string()}}});
                self.edit(Kind::Namespace, &"kube-system".into(), &patch);
            }
            Action::Crash { down_for } => self.crash(down_for),
            Action::Overlap { lasts } => self.overlap(lasts),
            Action::Freeze { lasts } => self.freeze(lasts),
            Action::Revoke { lasts } => {
                self.record_delay(lasts);
                self.network.revoke_credentials(now + lasts);
            }
            Action::DenyClaimDeletions { pool } => self.undeletable_pools.push(pool),
            Action::AllowClaimDeletions => self.undeletable_pools.clear(),
            Action::DenyNodeUpdates { node } => self.unwritable_nodes.push(node),
            Action::SilentConnections => self.silence_connections(),
            Action::SlowClaimCreation(delay) => self.network.delay_next_creation(delay),
            Action::SlowEvictions { lasts, timeout } => self.network.slow_evictions(now + lasts, timeout),
        }
    }

    pub fn apply_other(&mut self, (kind, key, object, manifest): &(Kind, Key, Object, Value)) {
        match object {
            Object::Overlay(_) | Object::Buffer(_) | Object::ProvisioningRequest(_)
                if self.store.get(*kind, key).is_some() =>
            {
                self.store.replace_spec(*kind, key, &json!({"spec": manifest["spec"]}));
            }
            Object::Overlay(_) | Object::Buffer(_) | Object::ProvisioningRequest(_) => {
                drop(self.store.create(*kind, key, manifest.clone()))
            }
            _ => self.store.set(*kind, key, Some(object.clone())),
        }
        if let Object::Namespace(meta) = object
            && key.name() == "kube-system"
        {
            self.options = joiner_engine::ClusterOptions::read(meta, &self.options, &AWS);
        }
    }

    fn apply(&mut self, manifests: &joiner_manifests::Manifests) {
        for pool in &manifests.pools {
            self.apply_pool(pool);
        }
        for other in &manifests.others {
            if let (_, key, Object::StorageClass(class), _) = other {
                // Manifests assume a class for the volumes of a workload, which must not replace a real one.
                let classes = &mut Arc::make_mut(&mut self.scheduler.context.storage).classes;
                if classes.contains_key(key) {
                    continue;
                }
                classes.insert(key.clone(), class.clone());
            }
            self.apply_other(other);
        }
        for daemon in manifests.supporting.daemons() {
            self.apply_daemon(daemon);
        }
        for workload in &manifests.workloads {
            self.apply_workload(workload);
        }
    }

    fn edit_all(&mut self, kind: Kind, patch: &Value) {
        for key in self.store.keys(kind) {
            self.edit(kind, &key, patch);
        }
    }

    /// Pods and namespaces are not stored as JSON, so only what Joiner reads of their metadata can be patched.
    fn edit(&mut self, kind: Kind, key: &Key, patch: &Value) {
        match (kind, self.store.get(kind, key)) {
            (Kind::Pod, Some(Object::Pod(pod))) => {
                let mut pod = crate::surge::patched(pod, patch);
                if let Some(value) = patch["metadata"]["annotations"].get(keys::DO_NOT_DISRUPT) {
                    pod.do_not_disrupt = value.as_str().map(Into::into);
                }
                self.store.put_pod(pod);
            }
            (Kind::Namespace, stored) => {
                let mut meta = if let Some(Object::Namespace(meta)) = stored { json!(meta) } else { json!({}) };
                merge(&mut meta, &patch["metadata"]);
                if let Ok(meta) = serde_json::from_value(meta) {
                    self.apply_other(&(kind, key.clone(), Object::Namespace(meta), Value::Null));
                }
            }
            _ => {
                if kind == Kind::Node && patch["spec"]["unschedulable"] == true {
                    self.check(|checker, _| {
                        checker.ledger.cordoned_by_user.insert(key.clone());
                    });
                }
                self.store.edit(kind, key, patch);
            }
        }
    }

    /// A class that the manifests do not include is taken to be a plain AL2023 one.
    pub fn apply_pool(&mut self, pool: &NodePool) {
        let key = Key::from(&pool.metadata);
        let class = Key::from(pool.class_ref().name.as_str());
        if self.store.get(Kind::NodeClass(&AWS), &class).is_none() {
            self.store.create(Kind::NodeClass(&AWS), &class, json!(Ec2NodeClass::plain(class.name())));
        }
        let document =
            json!({"metadata": {"name": key.name(), "annotations": pool.metadata.annotations}, "spec": pool.spec});
        if self.store.get(Kind::NodePool, &key).is_none() {
            self.store.create(Kind::NodePool, &key, document);
        } else {
            self.store.replace_spec(Kind::NodePool, &key, &document);
        }
    }
}
