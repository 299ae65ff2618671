//! Reads one manifest after another into [`Manifests`], with the checks and defaults that a cluster's admission
//! applies.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::admission::{self, Problem};
use joiner_api::aws::AWS;
use joiner_api::unknown::read_tolerantly;
use joiner_api::{Ec2NodeClass, Meta, crd, keys};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admission::{Admission, KINDS as ADMISSION_KINDS};
use crate::{Manifests, Workload};
use joiner_model::{Decoder, Key, Kind, Object, Owner, Phase, VolumeClaim};

/// This limit makes a typo in `replicas` an error, not an hour of swapping.
const MAX_REPLICAS: u64 = 200_000;
const WORKLOADS: [&str; 6] = ["Deployment", "StatefulSet", "ReplicaSet", "Job", "CronJob", "Pod"];
/// Kinds from before Karpenter's v1 API, each with its successor.
const RETIRED: [(&str, &str); 2] = [("Provisioner", "NodePool"), ("AWSNodeTemplate", "EC2NodeClass")];

/// Reads with the path of the field that fails, under `prefix`.
fn tracked<T>(
    value: &Value,
    prefix: &str,
    read: impl FnOnce(serde_path_to_error::Deserializer<&Value>) -> serde_json::Result<T>,
) -> Result<T, Vec<Problem>> {
    let mut track = serde_path_to_error::Track::new();
    let result = read(serde_path_to_error::Deserializer::new(value, &mut track));
    result.map_err(|error| {
        let (path, message) = (track.path().to_string(), error.to_string());
        // The decoder reads a custom resource whole, and then begins its error with the path.
        let (path, message) = message.split_once(": ").filter(|_| path == ".").unwrap_or((&path, &message));
        vec![Problem::new(format!("{prefix}{path}"), message)]
    })
}

fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// An API server reads `null` as if the field were missing.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for child in fields.values_mut() {
                remove_nulls(child);
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_nulls(item);
            }
        }
        _ => {}
    }
}

fn reject(field: impl Into<String>, message: impl Into<String>) -> Result<(), Vec<Problem>> {
    Err(vec![Problem::new(field, message)])
}

/// Takes the object of this name out of a list.
fn take<T>(list: &mut Vec<T>, key: &Key, meta: fn(&T) -> &Meta) -> Option<T> {
    Some(list.remove(list.iter().position(|each| meta(each).name == key.name())?))
}

#[derive(Default)]
pub struct Reader {
    found: Manifests,
    replicas: Option<usize>,
    pending: usize,
    decoder: Decoder,
    admission: Admission,
    /// The PersistentVolumeClaims that no cluster has acted on yet.
    new_claims: Vec<Key>,
    /// For each object read so far, by kind and key, whether it was a stored one.
    seen: BTreeMap<(String, Key), bool>,
}

impl Reader {
    /// `replicas` overrides that of every workload.
    pub fn new(replicas: Option<usize>) -> Self {
        Self { replicas, admission: Admission::new(), ..Self::default() }
    }

    pub fn is_workload(kind: &str) -> bool {
        WORKLOADS.contains(&kind)
    }

    /// Admission completes pods from other objects, so documents must be added in the order of this number.
    pub fn turn(kind: &str) -> u8 {
        if ADMISSION_KINDS.contains(&kind) { 0 } else { 1 + u8::from(Self::is_workload(kind)) }
    }

    /// Returns the objects so far, as they are once Kubernetes' own controllers have acted on them.
    pub fn manifests(&self) -> Manifests {
        let mut found = self.found.clone();
        found.run_controllers(self.new_claims.clone());
        found
    }

    /// The same as [`Self::manifests`], without a copy.
    pub fn finish(mut self) -> Manifests {
        self.found.run_controllers(self.new_claims);
        self.found
    }

    /// Whether `add` looks at more of such an object than its kind.
    pub fn reads(kind: &str) -> bool {
        Self::is_workload(kind) || Kind::named(kind, &AWS).is_some() || ADMISSION_KINDS.contains(&kind)
    }

    /// Adds one document. An object that a cluster has stored is not checked again, and one that a user wrote replaces
    /// the stored object of the same name.
    pub fn add(&mut self, mut document: Value, is_stored: bool) -> Result<(), Vec<Problem>> {
        remove_nulls(&mut document);
        let name = text(&document, "/kind").to_owned();
        let version = text(&document, "/apiVersion");
        if !Self::reads(&name) {
            return self.ignore(name, version);
        }
        if ADMISSION_KINDS.contains(&name.as_str()) {
            self.admission.add_class(document);
            return Ok(());
        }
        let kind = Kind::named(&name, &AWS);
        if let Some(current) = kind.map(Kind::api_version).filter(|current| current.starts_with("karpenter."))
            && version.starts_with("karpenter.")
            && version != current
        {
            return reject("apiVersion", format!("{version} is no longer served; migrate the object to {current}"));
        }
        if text(&document, "/metadata/name").is_empty() {
            return reject("metadata.name", "the object has no name; give it one, as text");
        }
        if kind.is_none_or(Kind::is_namespaced) {
            if text(&document, "/metadata/namespace").is_empty() {
                document["metadata"]["namespace"] = json!("default");
            }
        } else if let Some(metadata) = document["metadata"].as_object_mut() {
            // An API server also drops the namespace of a cluster-scoped object.
            metadata.remove("namespace");
        }
        let key = Key::new(text(&document, "/metadata/namespace"), text(&document, "/metadata/name"));
        match self.seen.insert((name.clone(), key.clone()), is_stored) {
            Some(true) if !is_stored => self.forget(&name, &key),
            Some(_) => return reject("metadata.name", format!("another {name} has this name; rename or remove one")),
            None => {}
        }
        match kind {
            Some(Kind::NodePool) if !is_stored => {
                let mut pool = admission::node_pool(&document)?;
                if let Some(old) = take(&mut self.found.pools, &key, |pool| &pool.metadata) {
                    pool.status = old.status;
                    // Where the hash cannot be computed, the stored one stands.
                    let hashes =
                        old.metadata.annotations.into_iter().filter(|(name, _)| name.starts_with(keys::POOL_HASH));
                    pool.metadata.annotations.extend(hashes.filter(|_| old.spec.template == pool.spec.template));
                }
                self.found.pools.push(pool);
            }
            Some(Kind::NodeClass(_)) if !is_stored => {
                let mut class = admission::node_class(&document)?;
                if let Some(old) = take(&mut self.found.classes, &key, |class| &class.metadata) {
                    // The stored conditions are dropped, because the new spec may mend what they report.
                    class.status = old.status;
                    class.status.conditions = Default::default();
                }
                self.found.classes.push(class);
            }
            Some(Kind::NodeOverlay) if !is_stored => {
                admission::node_overlay(&document)?;
                self.add_other(Kind::NodeOverlay, document)?;
            }
            Some(Kind::CapacityBuffer) if !is_stored => {
                admission::capacity_buffer(&document)?;
                self.add_other(Kind::CapacityBuffer, document)?;
            }
            Some(Kind::DaemonSet) => {
                if let Some(spec) = document.pointer_mut("/spec/template/spec") {
                    self.admission.admit(spec);
                }
                self.add_other(Kind::DaemonSet, document)?;
            }
            Some(Kind::PersistentVolumeClaim) if !is_stored && document["status"].get("phase").is_none() => {
                self.add_other(Kind::PersistentVolumeClaim, document)?;
                self.new_claims.push(key);
            }
            Some(Kind::Pod) | None => self.add_workload(name, &key, document, is_stored)?,
            Some(kind) => self.add_other(kind, document)?,
        }
        Ok(())
    }

    fn ignore(&mut self, kind: String, version: &str) -> Result<(), Vec<Problem>> {
        if kind.is_empty() {
            return reject("kind", "this is no Kubernetes object; give it an apiVersion and a kind, or remove it");
        }
        if let Some((_, successor)) = RETIRED.iter().find(|(old, _)| *old == kind && version.starts_with("karpenter."))
        {
            return reject("kind", format!("{kind} is from before Karpenter's v1 API; rewrite it as a v1 {successor}"));
        }
        let near = WORKLOADS
            .into_iter()
            .chain(["DaemonSet", "Namespace", "NodePool", "EC2NodeClass", "NodeOverlay", "CapacityBuffer"])
            .find(|known| {
                strsim::damerau_levenshtein(&known.to_lowercase(), &kind.to_lowercase()) <= usize::from(known.len() > 3)
            });
        *self.found.ignored.entry(kind).or_default() += 1;
        match near {
            Some(near) => reject("kind", format!("no such kind; did you mean {near}?")),
            None => Ok(()),
        }
    }

    /// Pools and classes are replaced where they are read, since they keep their status.
    fn forget(&mut self, kind: &str, key: &Key) {
        let found = &mut self.found;
        found.workloads.retain(|each| each.kind != kind || each.template.key != *key);
        match Kind::named(kind, &AWS) {
            Some(Kind::Pod) => found.pods.retain(|pod| pod.key != *key),
            Some(Kind::Node) => {
                take(&mut found.nodes, key, |node| &node.metadata);
            }
            Some(Kind::NodeClaim) => {
                take(&mut found.claims, key, |claim| &claim.metadata);
            }
            Some(kind) => found.others.retain(|other| (other.0, &other.1) != (kind, key)),
            None => {}
        }
    }

    fn add_other(&mut self, kind: Kind, document: Value) -> Result<(), Vec<Problem>> {
        if let Kind::NodeClass(_) = kind {
            let read = |document: &Value| tracked(document, "", |source| Ec2NodeClass::deserialize(source));
            self.found.classes.push(read_tolerantly(document, crd::class_schema(), read)?);
            return Ok(());
        }
        let (key, mut object) = tracked(&document, "", |source| self.decoder.decode(kind, source))?;
        let has_status = |field: &str| document["status"].get(field).is_some();
        match &mut object {
            Object::Node(node) => {
                Arc::make_mut(node).ready |= !has_status("conditions");
                self.found.nodes.push(node.clone());
            }
            Object::Claim(claim) => self.found.claims.push(claim.clone()),
            Object::Pool(pool) => self.found.pools.push(Arc::unwrap_or_clone(pool.clone())),
            other => {
                let is_kept = kind == Kind::PodDisruptionBudget || other.metadata().is_some();
                let manifest = if is_kept { document } else { Value::Null };
                self.found.supporting.insert(key.clone(), object.clone());
                self.found.others.push((kind, key, object, manifest));
            }
        }
        Ok(())
    }

    fn add_workload(
        &mut self,
        kind: String,
        key: &Key,
        mut document: Value,
        is_stored: bool,
    ) -> Result<(), Vec<Problem>> {
        // A stored workload with an owner is counted through that owner, and a stored CronJob through its Jobs.
        if kind != "Pod" && is_stored && (kind == "CronJob" || document["metadata"].get("ownerReferences").is_some()) {
            return Ok(());
        }
        let is_suspended = document["spec"]["suspend"] == true;
        let outer = if kind == "CronJob" { "spec.jobTemplate." } else { "" };
        if kind == "CronJob" {
            document = document.pointer_mut("/spec/jobTemplate").map(Value::take).unwrap_or_default();
        }
        let (prefix, mut template) = match kind.as_str() {
            "Pod" => (String::new(), document.take()),
            _ => (
                format!("{outer}spec.template."),
                document.pointer_mut("/spec/template").map(Value::take).unwrap_or_default(),
            ),
        };
        if template.pointer("/spec/containers/0").is_none() || !template.get("metadata").is_none_or(Value::is_object) {
            return reject(format!("{prefix}spec.containers"), "the pod has no containers; list at least one here");
        }
        template["metadata"]["name"] = json!(key.name());
        template["metadata"]["namespace"] = json!(key.namespace());
        self.admission.set_priority(&mut template["spec"]);
        let is_admitted = is_stored && kind == "Pod";
        if !is_admitted {
            self.admission.admit(&mut template["spec"]);
        }
        if !self.found.supporting.namespaces.contains_key(&key.namespace().into()) {
            self.add_other(Kind::Namespace, json!({"metadata": {"name": key.namespace()}}))?;
        }
        let ranges = self.found.supporting.limit_ranges_in(key.namespace()).filter(|_| !is_admitted);
        let mut pod = tracked(&template, &prefix, |source| self.decoder.pod(source, ranges))?;
        if pod.phase == Phase::Finished || is_admitted || pod.node.is_some() && kind == "Pod" {
            // With no status, it runs on its node or is yet to be tried by the scheduler.
            if pod.metrics_info.phase.is_empty() {
                pod.phase = if pod.node.is_some() { Phase::Running } else { Phase::Unschedulable };
            }
            if pod.phase != Phase::Finished {
                self.found.pods.push(Arc::new(pod));
            }
            return Ok(());
        }
        let field = if kind.ends_with("Job") { "parallelism" } else { "replicas" };
        let written = document["spec"].get(field);
        let Some(count) = written.map_or(Some(1), Value::as_u64).filter(|count| *count <= MAX_REPLICAS) else {
            return reject(format!("{outer}spec.{field}"), format!("write a whole number from 0 to {MAX_REPLICAS}"));
        };
        let is_over = is_suspended || document["status"].get("completionTime").is_some();
        let max_count = if is_over { 0 } else { document["spec"]["completions"].as_u64().unwrap_or(u64::MAX) };
        let count = self.replicas.filter(|_| kind != "Pod").unwrap_or(count.min(max_count) as usize);
        self.pending += count;
        if self.pending as u64 > 2 * MAX_REPLICAS {
            return reject(
                format!("{outer}spec.{field}"),
                format!("the workloads have over {} pods in all; plan fewer", 2 * MAX_REPLICAS),
            );
        }
        let keeps_its_size = written.is_none() && self.replicas.is_none() && field == "replicas";
        if kind == "StatefulSet" {
            pod.owner = Owner::StatefulSet;
        }
        if kind != "Pod" {
            pod.set_workload(if kind.ends_with("Job") { "batch/v1" } else { "apps/v1" }, &kind, key.name());
        }
        let claim_templates = self.claim_templates(&document)?;
        let workload = Workload {
            kind,
            replicas: count,
            template: pod,
            strategy: document["spec"]["strategy"].clone(),
            progress_deadline: document["spec"]["progressDeadlineSeconds"].clone(),
            claim_templates,
            keeps_its_size,
            is_stored,
        };
        if !workload.template.belongs_to_node() {
            self.found.workloads.push(workload);
        }
        Ok(())
    }

    /// Reads a StatefulSet's templates of claims, each with its name.
    fn claim_templates(&mut self, workload: &Value) -> Result<Vec<(String, VolumeClaim)>, Vec<Problem>> {
        let mut found = Vec::new();
        for (index, template) in workload["spec"]["volumeClaimTemplates"].as_array().into_iter().flatten().enumerate() {
            let prefix = format!("spec.volumeClaimTemplates[{index}].");
            let decoded =
                tracked(template, &prefix, |source| self.decoder.decode(Kind::PersistentVolumeClaim, source))?;
            if let (key, Object::VolumeClaim(claim)) = decoded {
                found.push((key.name().to_owned(), *claim));
            }
        }
        Ok(found)
    }
}
