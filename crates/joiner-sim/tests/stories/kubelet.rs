//! A class's kubelet settings, with expressions and with fields that Joiner only passes on; and its enclaves.

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_api::Status;
use joiner_testkit::*;

use crate::*;

fn with_kubelet(alias: &str, kubelet: Value) -> Scenario {
    let class = class().with("/spec/amiSelectorTerms/0/alias", alias);
    let mut scenario =
        scenario(&[class, general_pool(&[up_to(8)]), deployment("web", 40, "50m", "64Mi")], Vec::new(), 300);
    // An API server stores what `joiner plan` would refuse.
    scenario.manifests.classes[0].spec.kubelet = serde_json::from_value(kubelet).unwrap();
    scenario.aws_gates.kubelet_expressions = true;
    scenario
}

#[test]
fn expressions_give_each_type_its_own_limits_on_every_family() {
    for alias in ["al2023@latest", "al2@latest", "bottlerocket@latest"] {
        let kubelet = json!({"maxPods": "vcpus * 4", "kubeReserved": {"cpu": "vcpus * 100"}});
        let run = play(with_kubelet(alias, kubelet));
        assert!(run.end().running_pods == 40 && run.longest_wait() < 60.0, "{alias}");
        for node in &run.0.nodes {
            let cpus = node.capacity.cpu / 1000;
            assert_eq!((node.allocatable.pods, node.allocatable.cpu), (cpus * 4, cpus * 900), "{alias}");
        }
    }
}

#[test]
fn a_kubelet_that_cannot_be_applied_makes_its_class_unready_with_the_reason() {
    for (alias, kubelet, has_gate, reason) in [
        ("al2023@latest", json!({"maxPods": "vcpus * 4"}), false, "KubeletExpressionsDisabled"),
        ("al2023@latest", json!({"maxPods": "vcpus *"}), true, "KubeletExpressionInvalid"),
        ("al2023@latest", json!({"maxPods": "10 / (vcpus - 4)"}), true, "KubeletExpressionEvaluationFailed"),
        ("al2023@latest", json!({"serializeImagePulls": "no"}), true, "InvalidKubeletConfiguration"),
        ("bottlerocket@latest", json!({"serializeImagePulls": false}), true, "UnsupportedKubeletConfiguration"),
    ] {
        let mut scenario = with_kubelet(alias, kubelet);
        scenario.aws_gates.kubelet_expressions = has_gate;
        let run = play(scenario);
        assert_eq!(run.condition_of(CLASSES, "ValidationSucceeded").unwrap().reason, reason);
        assert!(
            run.0.figures.launches == 0 && run.condition_of(Kind::NodePool, "Ready").unwrap().status == Status::False
        );
    }
}

#[test]
fn any_kubelet_field_reaches_the_node_and_a_change_to_it_drifts() {
    let mut scenario = with_kubelet("al2023@latest", json!({"maxParallelImagePulls": 7, "serializeImagePulls": false}));
    let edit = Action::EditClasses(json!({"spec": {"kubelet": {"maxParallelImagePulls": 9}}}));
    scenario.timeline.push((Duration::from_secs(100), edit));
    let run = play(Scenario { duration: Duration::from_secs(900), ..scenario });
    let has = |text: &str| {
        let mut user_data = run.0.templates.iter().map(|each| BASE64_STANDARD.decode(&each.user_data).unwrap());
        user_data.any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    };
    assert!(has(r#""maxParallelImagePulls":9"#) && has(r#""serializeImagePulls":false"#));
    assert!(run.0.figures.evictions == 40 && run.end().running_pods == 40);
}

#[test]
fn a_class_with_enclaves_launches_only_types_that_have_them() {
    let pool = pool("default", &[types(&["t3.xlarge", "m5.xlarge"])]);
    let launch = |class: Value| settles(&[class, pool.clone(), one_per_node("web", 1)], Vec::new(), 200);
    assert_eq!(launch(class()).launched("instance-type"), ["t3.xlarge"]);
    let run = launch(class().with("/spec/enclaveOptions/enabled", true));
    assert!(run.launched("instance-type") == ["m5.xlarge"] && run.0.templates.iter().all(|each| each.has_enclaves));
}
