//! Plans come true whatever the order in which their nodes boot.

use std::sync::Arc;

use joiner_model::{Phase, Pod};
use joiner_sim::CloudFaults;
use joiner_testkit::*;

use crate::*;

fn mixed_services() -> Vec<Value> {
    let service = |index: usize| {
        let cpu = 250 << (index % 4);
        deployment(&format!("svc-{index}"), 3, &format!("{cpu}m"), &format!("{}Mi", cpu << (index % 3)))
    };
    let pool = general_pool(&[up_to(16)]).with("/spec/disruption/consolidateAfter", "Never");
    (0..40).map(service).chain([pool]).collect()
}

#[test]
fn each_node_opens_as_it_is_ready_and_no_second_round_is_needed() {
    for seed in 0..4 {
        let boot = (Duration::from_secs(30), Duration::from_secs(150));
        let run = play(Scenario { seed, boot, ..scenario(&mixed_services(), Vec::new(), 400) });
        assert_eq!(run.times_of("computed new nodeclaim(s) to fit pod(s)").len(), 1, "seed {seed}");
        let (initialized, opened) = (run.times_of("initialized nodeclaim"), run.times_of("opened nodes"));
        for ready in initialized {
            assert!(opened.iter().any(|at| (ready..=ready + 4).contains(at)), "seed {seed}: {ready} {opened:?}");
        }
        let pods = run.0.objects.iter().filter(|(kind, ..)| *kind == Kind::Pod).count();
        assert_eq!((run.end().running_pods, pods), (120, 120));
    }
}

#[test]
fn a_first_choice_that_is_sold_out_costs_only_one_more_request() {
    let sold_out = Action::Cloud(CloudFaults { sold_out: vec!["*/us-east-1b/*".into()], ..CloudFaults::default() });
    let run = settles(&[general_pool(&[]), one_per_node("web", 3)], vec![(0, sold_out)], 200);
    assert!(run.times_of("launched nodeclaim").iter().all(|at| *at <= 3), "{:?}", run.times_of("launched nodeclaim"));
    assert_eq!(run.0.figures.launches, 3);
    assert!(run.said("us-east-1b") && !run.launched("zone").contains(&"us-east-1b"));
}

/// From Kubernetes 1.35 the scheduler nominates a pod while it binds its volumes, and the pod stays pending meanwhile.
#[test]
fn a_nomination_that_joiner_did_not_make_is_never_cleared() {
    let documents = [general_pool(&[]), deployment("web", 1, "1", "1Gi")];
    let pod = manifests(&documents).workloads[0].pod(1);
    // The simulated scheduler leaves a nominee alone while its node is cordoned.
    let cordon = json!({"spec": {"unschedulable": true}});
    let nominated = Pod {
        key: Key::new("default", "binding"),
        uid: "9999".into(),
        resource_version: "9999".into(),
        nominated: Some("node-00003".into()),
        phase: Phase::Unschedulable,
        ..pod
    };
    let timeline = vec![
        (100, Action::Edit(Kind::Node, Key::default(), cordon)),
        (101, Action::Put(Kind::Pod, nominated.key.clone(), Some(Object::Pod(Arc::new(nominated))))),
    ];
    let run = play(scenario(&documents, timeline, 145));
    let stored = run.0.objects.iter().find(|(_, key, _)| key.name() == "binding");
    let Some((.., Object::Pod(pod))) = stored else { panic!("the pod is gone") };
    assert_eq!(pod.nominated.as_deref(), Some("node-00003"));
}

#[test]
fn a_first_choice_that_is_sold_out_buys_no_much_dearer_type_in_its_zone() {
    let sold_out = ["c6a.*/us-east-1b/*", "c6a.*/us-east-1c/*"].map(String::from).into();
    let spot = test("karpenter.sh/capacity-type", "In", &["spot"]);
    let documents = [pool("default", &[types(&["c6a.xlarge", "r6i.xlarge"]), spot]), one_per_node("web", 6)];
    let run =
        play(scenario(&documents, vec![(0, Action::Cloud(CloudFaults { sold_out, ..CloudFaults::default() }))], 60));
    assert_eq!(run.launched("instance-type"), ["c6a.xlarge"; 6]);
}

/// Left to the scheduler, the small pods would spread over the room that is planned for the large ones.
#[test]
fn large_pods_of_a_spread_keep_their_room_in_a_plan_of_many_nodes() {
    let spreading = |app: &str, replicas: usize, cpu: &str| {
        let rule = json!([spread(app, joiner_api::keys::ZONE, 1)]);
        deployment(app, replicas, cpu, "1Gi").pod("topologySpreadConstraints", rule)
    };
    let mut documents: Vec<Value> = (0..5).map(|index| spreading(&format!("small-{index}"), 30, "1")).collect();
    documents.push(spreading("wide", 30, "5"));
    documents.push(deployment("plain", 60, "1", "1Gi"));
    documents.push(general_pool(&[up_to(8)]).with("/spec/disruption/consolidateAfter", "Never"));
    let run = play(scenario(&documents, Vec::new(), 200));
    assert_eq!(run.times_of("computed new nodeclaim(s) to fit pod(s)").len(), 1);
    assert_eq!(run.end().running_pods, 240);
}
