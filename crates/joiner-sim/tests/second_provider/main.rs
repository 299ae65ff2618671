//! Proves that the engine needs nothing of AWS, by running it on a second provider.

mod cloud;
mod cluster;

use joiner_api::keys;
use joiner_model::{Kind, Object};
use serde_json::json;

use crate::cloud::TINY;
use crate::cluster::Cluster;

/// A cluster in which eight pods have had time to start.
fn started() -> Cluster {
    let mut cluster = Cluster::new();
    cluster.replicas = 8;
    cluster.run_for_minutes(1);
    cluster
}

/// The size and image of each running machine, once all pods run and nothing of AWS has been said.
fn machines(cluster: &Cluster) -> Vec<String> {
    assert_eq!(cluster.store.pods().filter(|pod| pod.node.is_some()).count(), cluster.replicas);
    let words = cluster.said.to_lowercase();
    assert_eq!(
        words.split(|c: char| !c.is_alphanumeric()).find(|word| *word == "aws" || word.starts_with("ec2")),
        None
    );
    let running = cluster.cloud.running();
    assert_eq!(cluster.store.claims().count(), running.len());
    running.iter().map(|each| format!("{} {}", each.machine.instance_type, each.image)).collect()
}

#[test]
fn pending_pods_get_the_cheapest_machine_with_the_providers_own_labels() {
    let cluster = started();
    assert_eq!(machines(&cluster), ["large image-1"]);
    let claim = cluster.store.claims().next().unwrap();
    assert!(claim.is_initialized());
    let node = cluster.store.nodes().next().unwrap();
    assert_eq!(node.metadata.label("tiny.example/class"), Some("default"));
    assert_eq!(node.metadata.label(keys::ZONE), None);
    let Some(Object::Class(class)) = cluster.store.get(Kind::NodeClass(&TINY), &"default".into()) else { panic!() };
    assert!(class.status.conditions.is_true("Ready") && class.metadata.has_finalizer("tiny.example/termination"));
    assert_eq!(class.status.resolved["image"], "image-1");
}

#[test]
fn the_providers_rules_and_its_hash_each_drift_a_node() {
    let mut cluster = started();
    *cluster.cloud.image.lock().unwrap() = "image-2".into();
    cluster.run_for_minutes(5);
    assert_eq!(machines(&cluster), ["large image-2"]);
    assert!(cluster.said.contains("ImageDrift") && !cluster.said.contains("NodeClassDrift"));

    cluster.store.edit(Kind::NodeClass(&TINY), &"default".into(), &json!({"spec": {"disk": 20}}));
    cluster.run_for_minutes(5);
    assert_eq!(machines(&cluster), ["large image-2"]);
    assert!(cluster.said.contains("NodeClassDrift"));
    assert_eq!(cluster.cloud.machines.lock().unwrap().len(), 3);
}

#[test]
fn a_wasteful_node_is_replaced_by_a_cheaper_one_and_an_empty_one_is_removed() {
    let mut cluster = started();
    cluster.replicas = 2;
    cluster.run_for_minutes(20);
    assert_eq!(machines(&cluster), ["small image-1"]);

    cluster.replicas = 0;
    cluster.run_for_minutes(5);
    assert_eq!(machines(&cluster), [""; 0]);
    assert_eq!(cluster.store.nodes().count(), 0);
}
