//! Which pods count as released from their ReplicaSet.

use joiner_model::{Decoder, Kind, Object, Surge};
use serde_json::{Value, json};

fn is_released(name: &str, set: &str, owners: Value) -> bool {
    let annotations = json!({"joiner.dev/surge": "true", "joiner.dev/surged-from": set});
    let pod = json!({"metadata": {"name": name, "annotations": annotations, "ownerReferences": owners}});
    let Ok((_, Object::Pod(pod))) = Decoder::default().decode(Kind::Pod, &pod) else { panic!("{pod}") };
    matches!(pod.surge, Surge::Released(_))
}

#[test]
fn only_a_pod_that_could_have_left_the_replica_set_is_believed() {
    let owner =
        |kind: &str, controller: bool| json!([{"apiVersion": "apps/v1", "kind": kind, "controller": controller}]);
    assert!(is_released("web-7d9f-x2b4c", "web-7d9f", owner("Deployment", false)));
    assert!(is_released("web-7d9f-x2b4c", "web-7d9f", json!([])), "the first release left it with no owner");
    let long = "w".repeat(70);
    assert!(is_released(&format!("{}x2b4c", &long[..58]), &long, json!([])));

    assert!(!is_released("web-7d9f-x2b4c", "web-7d9f", owner("ReplicaSet", true)));
    assert!(!is_released("web-7d9f-0", "web-7d9f", owner("StatefulSet", true)));
    assert!(!is_released("db-0", "web-7d9f", json!([])));
    assert!(!is_released("web?watch=1-x", "web?watch=1", json!([])));
}
