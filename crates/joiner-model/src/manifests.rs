//! Manifests as users write them, read as a cluster would admit them.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::admission::{self, Problem};
use joiner_api::{Ec2NodeClass, NodePool};
use serde_json::{Value, json};

use crate::{
    Catalog, Decoder, Host, Key, Kind, Node, Object, Owner, Phase, Pod, Pool, Resources, Snapshot, Surroundings,
};

/// A slip in `replicas` should be an error, not an hour of swapping.
const MOST_REPLICAS: u64 = 200_000;
const WORKLOADS: [&str; 5] = ["Deployment", "StatefulSet", "ReplicaSet", "Job", "Pod"];

#[derive(Clone, Debug)]
pub struct Workload {
    pub kind: String,
    pub replicas: usize,
    /// Under the workload's own name.
    pub template: Pod,
    /// A Deployment whose old pods must be gone before new ones start.
    pub is_recreated: bool,
    /// The names of a StatefulSet's volume claim templates.
    claim_templates: Vec<String>,
}

impl Workload {
    pub fn pod(&self, ordinal: usize) -> Pod {
        let (mut pod, key) = (self.template.clone(), &self.template.key);
        if self.kind != "Pod" {
            pod.key = Key::new(key.namespace(), &format!("{}-{ordinal}", key.name()));
        }
        pod.volumes.extend(self.claim_templates.iter().map(|name| format!("{name}-{}", pod.key.name())));
        pod
    }
}

#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub pools: Vec<NodePool>,
    pub classes: Vec<Ec2NodeClass>,
    /// Pods that have no node are workloads of one replica.
    pub workloads: Vec<Workload>,
    pub nodes: Vec<Arc<Node>>,
    pub bound_pods: Vec<Arc<Pod>>,
    /// Everything else that bears on scheduling, each with its manifest.
    pub others: Vec<(Kind, Key, Object, Value)>,
    pub surroundings: Surroundings,
    /// How many objects of each other kind there were.
    pub ignored: BTreeMap<String, usize>,
}

/// Reads with the path of the field that fails, under `prefix`.
fn tracked<T>(
    value: &Value,
    prefix: &str,
    read: impl FnOnce(serde_path_to_error::Deserializer<&Value>) -> serde_json::Result<T>,
) -> Result<T, Vec<Problem>> {
    let mut track = serde_path_to_error::Track::new();
    let result = read(serde_path_to_error::Deserializer::new(value, &mut track));
    result.map_err(|error| vec![Problem::new(format!("{prefix}{}", track.path()), error.to_string())])
}

fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// An API server reads `null` as if the field were missing.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, field)| !field.is_null())
            .map(|(name, field)| (name.clone(), without_nulls(field)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

#[derive(Default)]
struct Reader {
    found: Manifests,
    decoder: Decoder,
    priorities: BTreeMap<String, Value>,
    seen: BTreeMap<(String, Key), usize>,
}

impl Manifests {
    /// `replicas` overrides that of every workload. Each problem comes with the index of its document.
    pub fn read(documents: &[Value], replicas: Option<usize>) -> Result<Self, Vec<(usize, Problem)>> {
        let mut reader = Reader::default();
        reader.priorities.extend([
            ("system-cluster-critical".into(), json!(2_000_000_000)),
            ("system-node-critical".into(), json!(2_000_001_000)),
        ]);
        // Admission gives pods defaults from other objects, so those come first.
        let mut order: Vec<usize> = (0..documents.len()).collect();
        order.sort_by_key(|index| WORKLOADS.contains(&text(&documents[*index], "/kind")));
        let mut problems = Vec::new();
        for index in order {
            let outcome = reader.add(index, without_nulls(&documents[index]), replicas);
            problems.extend(outcome.err().into_iter().flatten().map(|problem| (index, problem)));
        }
        problems.sort_by_key(|(index, _)| *index);
        if problems.is_empty() { Ok(reader.found) } else { Err(problems) }
    }

    /// With every workload's pods pending.
    pub fn snapshot(&self, catalog_for: impl Fn(&NodePool) -> Arc<Catalog>) -> Snapshot {
        let host = |node: &Arc<Node>| Host {
            name: node.metadata.name.clone(),
            labels: node.metadata.labels.clone(),
            taints: node.taints.clone(),
            allocatable: node.allocatable.clone(),
            attach_limits: self.surroundings.attach_limits.get(&(&node.metadata).into()).cloned().unwrap_or_default(),
            pods: self
                .bound_pods
                .iter()
                .filter(|pod| pod.node.as_deref() == Some(&node.metadata.name))
                .cloned()
                .collect(),
            closed: node.cordoned || node.metadata.is_deleting(),
        };
        let pool = |pool: &NodePool| {
            let own = || {
                self.nodes
                    .iter()
                    .filter(|node| node.metadata.label(joiner_api::keys::POOL) == Some(&pool.metadata.name))
            };
            let mut usage: Resources = own().map(|node| &node.capacity).sum();
            usage.set("nodes", own().count() as i64);
            Pool::new(pool, catalog_for(pool), &usage)
        };
        Snapshot {
            pods: self
                .workloads
                .iter()
                .flat_map(|workload| (0..workload.replicas).map(|ordinal| Arc::new(workload.pod(ordinal))))
                .collect(),
            hosts: self.nodes.iter().map(host).collect(),
            pools: self.pools.iter().filter(|pool| pool.spec.replicas.is_none()).map(pool).collect(),
            daemons: self.surroundings.daemons(),
            reservations: BTreeMap::new(),
            storage: self.surroundings.storage.clone(),
            namespaces: self.surroundings.namespaces.clone(),
        }
    }
}

impl Reader {
    fn add(&mut self, index: usize, mut document: Value, replicas: Option<usize>) -> Result<(), Vec<Problem>> {
        let wrong = |field: &str, message: &str| Err(vec![Problem::new(field, message)]);
        let name = text(&document, "/kind").to_owned();
        let (kind, is_workload) =
            (Kind::named(&name).filter(|kind| *kind != Kind::NodeClaim), WORKLOADS.contains(&name.as_str()));
        if name.is_empty() {
            return wrong("kind", "this is no Kubernetes object; give it an apiVersion and a kind, or remove it");
        }
        if name == "PriorityClass" {
            let applies_to = [text(&document, "/metadata/name")]
                .into_iter()
                .chain((document["globalDefault"] == true).then_some(""));
            self.priorities.extend(applies_to.map(|class| (class.to_owned(), document["value"].clone())));
            return Ok(());
        }
        if kind.is_none() && !is_workload {
            let known = WORKLOADS.into_iter().chain(["DaemonSet", "NodePool", "EC2NodeClass"]).find(|known| {
                strsim::damerau_levenshtein(&known.to_lowercase(), &name.to_lowercase()) <= usize::from(known.len() > 3)
            });
            *self.found.ignored.entry(name).or_default() += 1;
            return known.map_or(Ok(()), |known| wrong("kind", &format!("no such kind; did you mean {known}?")));
        }
        if text(&document, "/metadata/name").is_empty() {
            return wrong("metadata.name", "the object has no name; give it one, as text");
        }
        if text(&document, "/metadata/namespace").is_empty() && kind.is_none_or(Kind::is_namespaced) {
            document["metadata"]["namespace"] = json!("default");
        }
        let key = Key::new(text(&document, "/metadata/namespace"), text(&document, "/metadata/name"));
        if self.seen.insert((name.clone(), key.clone()), index).is_some() {
            return wrong("metadata.name", &format!("another {name} has this name; rename or remove one"));
        }
        match kind {
            _ if is_workload => self.add_workload(name, &key, &document, replicas)?,
            Some(Kind::NodePool) => self.found.pools.push(admission::node_pool(&document)?),
            Some(Kind::EC2NodeClass) => self.found.classes.push(admission::node_class(&document)?),
            Some(kind) => self.add_other(kind, document)?,
            None => {}
        }
        Ok(())
    }

    fn add_other(&mut self, kind: Kind, document: Value) -> Result<(), Vec<Problem>> {
        match tracked(&document, "", |source| self.decoder.decode(kind, source))? {
            (_, Object::Node(node)) => self.found.nodes.push(node),
            (key, object) => {
                self.found.surroundings.insert(key.clone(), object.clone());
                self.found.others.push((kind, key, object, document));
            }
        }
        Ok(())
    }

    fn add_workload(
        &mut self,
        kind: String,
        key: &Key,
        document: &Value,
        replicas: Option<usize>,
    ) -> Result<(), Vec<Problem>> {
        let (prefix, mut template) = if kind == "Pod" {
            ("", document.clone())
        } else {
            ("spec.template.", document.pointer("/spec/template").cloned().unwrap_or_default())
        };
        if template.pointer("/spec/containers/0").is_none() || !template.get("metadata").is_none_or(Value::is_object) {
            return Err(vec![Problem::new(
                format!("{prefix}spec.containers"),
                "the pod has no containers; list at least one here",
            )]);
        }
        (template["metadata"]["name"], template["metadata"]["namespace"]) = (json!(key.name()), json!(key.namespace()));
        if let Some(priority) = self
            .priorities
            .get(text(&template, "/spec/priorityClassName"))
            .filter(|priority| priority.is_i64() && template["spec"]["priority"].is_null())
        {
            template["spec"]["priority"] = priority.clone();
        }
        if !self.found.surroundings.namespaces.contains_key(&key.namespace().into()) {
            self.add_other(Kind::Namespace, json!({"metadata": {"name": key.namespace()}}))?;
        }
        let ranges = self.found.surroundings.limit_ranges_in(key.namespace());
        let mut pod = tracked(&template, prefix, |source| self.decoder.pod(source, ranges))?;
        if pod.phase == Phase::Finished || pod.node.is_some() && kind == "Pod" {
            self.found.bound_pods.extend((pod.phase != Phase::Finished).then(|| Arc::new(pod)));
            return Ok(());
        }
        let field = if kind == "Job" { "parallelism" } else { "replicas" };
        let Some(count) =
            document["spec"].get(field).map_or(Some(1), Value::as_u64).filter(|count| *count <= MOST_REPLICAS)
        else {
            return Err(vec![Problem::new(
                format!("spec.{field}"),
                format!("write a whole number from 0 to {MOST_REPLICAS}"),
            )]);
        };
        let count = replicas
            .filter(|_| kind != "Pod")
            .unwrap_or(count.min(document["spec"]["completions"].as_u64().unwrap_or(u64::MAX)) as usize);
        if kind == "StatefulSet" {
            pod.owner = Owner::StatefulSet;
        }
        let claims = document["spec"]["volumeClaimTemplates"].as_array().map_or(&[][..], Vec::as_slice);
        let claim_templates = claims.iter().map(|claim| text(claim, "/metadata/name").to_owned()).collect();
        let is_recreated = text(document, "/spec/strategy/type") == "Recreate";
        let workload = Workload { kind, replicas: count, template: pod, is_recreated, claim_templates };
        for claim in claims {
            self.add_volume_claims(&workload, claim)?;
        }
        self.found.workloads.extend(Some(workload).filter(|workload| !workload.template.belongs_to_node()));
        Ok(())
    }

    /// A StorageClass that the manifests do not include is taken to be EBS, bound where its first pod lands.
    fn add_volume_claims(&mut self, workload: &Workload, template: &Value) -> Result<(), Vec<Problem>> {
        let class = Some(text(template, "/spec/storageClassName")).filter(|name| !name.is_empty());
        let is_known = self
            .found
            .surroundings
            .keys(Kind::StorageClass)
            .iter()
            .any(|key| class.is_none_or(|class| key.name() == class));
        if !is_known {
            let metadata = json!({"name": class.unwrap_or("default"), "annotations": {"storageclass.kubernetes.io/is-default-class": class.is_none().to_string()}});
            self.add_other(Kind::StorageClass, json!({"metadata": metadata, "provisioner": crate::EBS_DRIVER, "volumeBindingMode": "WaitForFirstConsumer"}))?;
        }
        for pod in (0..workload.replicas).map(|ordinal| workload.pod(ordinal).key) {
            let metadata = json!({"name": format!("{}-{}", text(template, "/metadata/name"), pod.name()), "namespace": pod.namespace()});
            if !self
                .seen
                .contains_key(&("PersistentVolumeClaim".into(), Key::new(pod.namespace(), text(&metadata, "/name"))))
            {
                self.add_other(
                    Kind::PersistentVolumeClaim,
                    json!({"metadata": metadata, "spec": template.get("spec").unwrap_or(&json!({}))}),
                )?;
            }
        }
        Ok(())
    }
}
