//! Carries out what a timeline says.

use std::sync::Arc;

use joiner_api::{Ec2NodeClass, NodePool};
use joiner_engine::names;
use joiner_model::{Key, Kind, Object};
use serde_json::json;

use crate::Action;
use crate::world::{Event, World};

impl World {
    pub fn act(&mut self, action: Action) {
        let now = self.store.now;
        self.reconcile_soon();
        match action {
            Action::Scale { workload, replicas } => {
                self.replicas
                    .iter_mut()
                    .filter(|each| each.workload.template.key == workload)
                    .for_each(|each| each.workload.replicas = replicas);
            }
            Action::ApplyPool(pool) => self.apply_pool(&pool),
            Action::DeletePool(name) => drop(self.store.delete(Kind::NodePool, &name.as_str().into())),
            Action::Apply(manifests) => self.apply(&manifests),
            Action::Rebalance(count) => self.recommend_rebalance(count),
            Action::BreakNodes(count) => self.break_nodes(count),
            Action::Cloud(troubles) => self.aws.account().troubles = troubles,
            Action::Nodes(quirks) => self.quirks = quirks,
            Action::NewImage => {
                for key in self.keys(Kind::EC2NodeClass) {
                    let Some(Object::Class(class)) = self.store.get(Kind::EC2NodeClass, &key) else { continue };
                    let ids = ["x86_64", "arm64"]
                        .map(|arch| json!({"id": format!("ami-{arch}-{}", self.elapsed().as_secs())}));
                    let patch = json!({"spec": {"amiFamily": class.spec.family(), "amiSelectorTerms": ids}});
                    self.store.edit(Kind::EC2NodeClass, &key, &patch);
                }
            }
            Action::LoseInstance => {
                let Some(id) = self.dice.choice(self.node_of_instance.keys()).cloned() else { return };
                self.reclaim(&id);
            }
            Action::SpotWarnings(count) => self.warn_spot_instances(count),
            Action::FailStatusChecks(count) => self.fail_status_checks(count),
            Action::Message(body) => self.send_message(body),
            Action::Reserve(all) => self.aws.account().reserve(all),
            Action::EditClasses(patch) => self.edit_classes(&patch),
            Action::LoseClaims => {
                self.keys(Kind::NodeClaim).iter().for_each(|key| self.store.set(Kind::NodeClaim, key, None))
            }
            Action::Pause(is_on) => {
                let key = Key::from("kube-system");
                let mut meta = if let Some(Object::Namespace(meta)) = self.store.get(Kind::Namespace, &key) {
                    meta.clone()
                } else {
                    Arc::default()
                };
                Arc::make_mut(&mut meta).labels.insert(names::PAUSED.into(), is_on.to_string());
                self.store.set(Kind::Namespace, &key, Some(Object::Namespace(meta)));
            }
            Action::Crash { down_for } => self.crash(down_for),
            Action::Overlap { lasts } => {
                self.controllers
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|id| self.after(lasts, Event::Stop(id)));
                self.ledger.had_two_leaders = true;
                self.start_controller();
            }
            Action::Freeze { lasts } => {
                self.controllers.values_mut().for_each(|controller| controller.frozen_until = now + lasts)
            }
            Action::Revoke { lasts } => self.revoked_until = now + lasts,
        }
    }

    pub fn apply_other(&mut self, (kind, key, object, manifest): &(Kind, Key, Object, serde_json::Value)) {
        match object {
            Object::Overlay(_) | Object::Buffer(_) if self.store.get(*kind, key).is_some() => {
                self.store.replace_spec(*kind, key, &json!({"spec": manifest["spec"]}));
            }
            Object::Overlay(_) | Object::Buffer(_) => drop(self.store.create(*kind, key, manifest.clone())),
            _ => self.store.set(*kind, key, Some(object.clone())),
        }
        if let Object::Namespace(meta) = object
            && key.name() == "kube-system"
        {
            self.options = joiner_engine::ClusterOptions::read(meta, &self.options);
        }
    }

    /// A DaemonSet that changes replaces all of its pods at once.
    fn apply(&mut self, manifests: &joiner_model::Manifests) {
        manifests.pools.iter().for_each(|pool| self.apply_pool(pool));
        manifests.others.iter().for_each(|other| self.apply_other(other));
        for daemon in manifests.surroundings.daemons() {
            let old = self
                .store
                .pods()
                .filter(|pod| pod.owner == daemon.owner && pod.spec.namespace == daemon.spec.namespace);
            old.map(|pod| pod.key.clone())
                .collect::<Vec<_>>()
                .iter()
                .for_each(|key| self.store.set(Kind::Pod, key, None));
            self.daemons.retain(|other| other.key != daemon.key);
            self.daemons.push(daemon);
        }
    }

    fn edit_classes(&mut self, patch: &serde_json::Value) {
        self.keys(Kind::EC2NodeClass).iter().for_each(|key| drop(self.store.edit(Kind::EC2NodeClass, key, patch)));
    }

    fn keys(&self, kind: Kind) -> Vec<Key> {
        self.store.all(kind).map(|(key, _)| key.clone()).collect()
    }

    /// A class that the manifests do not include is taken to be a plain AL2023 one.
    pub fn apply_pool(&mut self, pool: &NodePool) {
        let (key, class) = (Key::from(&pool.metadata), Key::from(pool.class_ref().name.as_str()));
        if self.store.get(Kind::EC2NodeClass, &class).is_none() {
            self.store.create(Kind::EC2NodeClass, &class, json!(Ec2NodeClass::plain(class.name())));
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
