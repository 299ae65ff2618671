//! Objects that do not decode.

use joiner_model::{Decoder, Kind, Object};
use serde_json::{Value, json};

fn decode(kind: Kind, document: Value) -> Option<Object> {
    Decoder::default().decode_or_mark(kind, document.to_string().as_bytes()).map(|(_, object)| object)
}

#[test]
fn a_pod_that_does_not_decode_keeps_its_name_its_node_and_the_field_at_fault() {
    let metadata = json!({"name": "web", "namespace": "shop", "resourceVersion": "7"});
    let pod = json!({"metadata": metadata, "spec": {"nodeName": "one", "priority": "high"}});
    let object = decode(Kind::Pod, pod).unwrap();
    assert_eq!(object.version(), Some(7));
    let Object::Unreadable(pod) = object else { panic!("it decoded") };
    assert_eq!(pod.node.as_deref(), Some("one"));
    assert!(pod.to_string().starts_with("Pod shop/web cannot be read (spec.priority: invalid type"), "{pod}");
}

#[test]
fn a_node_whose_metadata_does_not_decode_keeps_its_provider_id() {
    let node = json!({"metadata": {"name": "one", "labels": 3}, "spec": {"providerID": "aws:///a/i-1"}});
    let Some(Object::Unreadable(node)) = decode(Kind::Node, node) else { panic!("it was not marked") };
    assert_eq!((&*node.metadata.name, node.provider_id.as_deref()), ("one", Some("aws:///a/i-1")));
    assert!(decode(Kind::Node, json!({"metadata": 3})).is_none());
}
