//! What the engine cannot be sure of is not deleted.

use joiner_api::aws::AWS;
use joiner_engine::Input;
use joiner_model::{Decoder, Kind};
use serde_json::json;

use super::rig::Rig;

/// With one instance, whose claim is gone. Returns its provider ID too.
fn with_orphan() -> (Rig, String) {
    let mut rig = Rig::new();
    rig.add_claim("lost", None);
    rig.run(5);
    let provider_id = rig.provider_ids()[0].to_owned();
    rig.edit(Kind::NodeClaim, "lost", &json!({"metadata": {"finalizers": [], "deletionTimestamp": rig.now}}));
    (rig, provider_id)
}

#[test]
fn an_orphan_is_kept_while_a_watch_is_broken_and_launches_go_on() {
    let (mut rig, _) = with_orphan();
    rig.engine.handle(rig.now, Input::Unwatched(Kind::Pod, true));
    rig.add_claim("new", None);
    rig.run(600);
    assert_eq!(rig.aws.running().len(), 2);
    rig.engine.handle(rig.now, Input::Unwatched(Kind::Pod, false));
    rig.run(200);
    assert_eq!(rig.aws.running().len(), 1);
}

#[test]
fn an_orphan_whose_node_the_watch_has_not_shown_is_not_terminated() {
    let (mut rig, provider_id) = with_orphan();
    rig.create_unseen(Kind::Node, json!({"metadata": {"name": "unseen"}, "spec": {"providerID": provider_id}}));
    rig.run(600);
    assert_eq!(rig.aws.running().len(), 1);
}

#[test]
fn a_class_is_not_released_while_a_claim_cannot_be_read() {
    let mut rig = Rig::new();
    rig.run(5);
    let garbled = json!({"metadata": {"name": "odd", "resourceVersion": "1"}, "spec": 3}).to_string();
    let (key, claim) = Decoder::default().decode_or_mark(Kind::NodeClaim, garbled.as_bytes()).unwrap();
    rig.engine.handle(rig.now, Input::Changed(Kind::NodeClaim, key.clone(), claim));
    rig.delete(Kind::NodeClass(&AWS), "default");
    rig.run(60);
    assert_eq!(rig.all(Kind::NodeClass(&AWS)).count(), 1);
    rig.engine.handle(rig.now, Input::Removed(Kind::NodeClaim, key, 2));
    rig.run(15);
    assert_eq!(rig.all(Kind::NodeClass(&AWS)).count(), 0);
}
