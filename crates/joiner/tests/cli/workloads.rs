//! The kinds of workload that people keep in Git, beyond plain Deployments.

use joiner_testkit::*;
use serde_json::json;

use crate::*;

/// Each node of this pool holds one pod of three cores, at $0.153 an hour.
fn folder(workloads: &str) -> Folder {
    Folder::with(&[("pool.json", &pool("default", &[types(&["c6a.xlarge"])]).to_string()), ("app.yaml", workloads)])
}

const PLAN: &str = "plan pool.json app.yaml";
const TEMPLATE: &str = "{spec: {containers: [{resources: {requests: {cpu: 3}}}]}}";

fn nodes(workloads: &str) -> usize {
    folder(workloads).json(PLAN)["nodes"].as_array().unwrap().len()
}

fn object(api_version: &str, kind: &str, spec: &str) -> String {
    let spec = spec.replace("TEMPLATE", TEMPLATE).replace("RESOURCES", "{requests: {cpu: 3}}");
    format!("---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {{name: app}}\nspec: {{{spec}}}\n")
}

#[test]
fn an_autoscalers_least_and_most_are_both_priced() {
    let target = "scaleTargetRef: {kind: Deployment, name: app}";
    for autoscaler in [
        object("autoscaling/v2", "HorizontalPodAutoscaler", &format!("{target}, minReplicas: 4, maxReplicas: 10")),
        object("keda.sh/v1alpha1", "ScaledObject", &format!("{target}, minReplicaCount: 4, maxReplicaCount: 10")),
    ] {
        let plan = folder(&(autoscaler + &object("apps/v1", "Deployment", "template: TEMPLATE"))).json(PLAN);
        assert_eq!((&plan["usdPerHour"], &plan["atMost"]["usdPerHour"]), (&json!(0.612), &json!(1.53)));
    }
}

#[test]
fn a_rollout_is_priced_once_whether_it_has_a_template_or_refers_to_one() {
    assert_eq!(nodes(&object("argoproj.io/v1alpha1", "Rollout", "replicas: 5, template: TEMPLATE")), 5);
    let referring =
        object("argoproj.io/v1alpha1", "Rollout", "replicas: 5, workloadRef: {kind: Deployment, name: app}");
    assert_eq!(nodes(&(referring + &object("apps/v1", "Deployment", "replicas: 0, template: TEMPLATE"))), 5);
}

#[test]
fn a_cron_job_costs_its_share_of_the_month() {
    let month = |schedule: &str| {
        let spec = format!("schedule: '{schedule}', jobTemplate: {{spec: {{parallelism: 10, template: TEMPLATE}}}}");
        let plan = folder(&object("batch/v1", "CronJob", &spec)).json(PLAN);
        assert_eq!(plan["usdPerHour"], 1.53);
        plan["month"]["usd"].as_f64().unwrap()
    };
    // A run is taken to hold its nodes for twelve minutes.
    assert_eq!([month("0 3 1 * *"), month("* * * * *")], [0.306, 1116.9]);
}

#[test]
fn the_pods_of_common_operators_are_priced() {
    let cases = [
        ("monitoring.coreos.com/v1", "Prometheus", "replicas: 2, shards: 2, resources: RESOURCES", 4),
        ("kafka.strimzi.io/v1beta2", "Kafka", "kafka: {replicas: 3, resources: RESOURCES}", 3),
        ("postgresql.cnpg.io/v1", "Cluster", "instances: 3, resources: RESOURCES", 3),
        (
            "ray.io/v1",
            "RayCluster",
            "headGroupSpec: {template: TEMPLATE}, workerGroupSpecs: [{groupName: a, replicas: 4, template: TEMPLATE}]",
            5,
        ),
        (
            "sparkoperator.k8s.io/v1beta2",
            "SparkApplication",
            "driver: {cores: 1, memory: 4g}, executor: {instances: 2, cores: 1, memory: 4g}",
            3,
        ),
    ];
    for (api_version, kind, spec, expected) in cases {
        assert_eq!(nodes(&object(api_version, kind, spec)), expected, "{kind}");
    }
}

#[test]
fn an_unknown_kind_is_a_warning_at_the_top_until_a_table_describes_it() {
    let folder = folder(&object("db.example.com/v1", "Shard", "size: 2, resources: RESOURCES"));
    for line in [PLAN, "simulate pool.json app.yaml"] {
        let (_, text) = folder.run(line);
        assert!(text.starts_with("Warning: Not priced: 1 Shard"), "{text}");
    }
    let table =
        "kinds:\n- group: db.example.com\n  kind: Shard\n  pods: [{replicas: spec.size, resources: spec.resources}]\n";
    folder.write("kinds.yaml", format!("\u{feff}{}", table.replace('\n', "\r\n")));
    assert_eq!(folder.json(&format!("{PLAN} --kinds kinds.yaml"))["usdPerHour"], 0.306);
    folder.write("kinds.yaml", table.replace("replicas", "replica"));
    let (code, text) = folder.run(&format!("{PLAN} --kinds kinds.yaml"));
    assert!(code == 1 && text.contains("kinds.yaml") && text.contains("replica"), "{text}");
}

#[test]
fn a_kind_that_its_group_does_not_have_is_named() {
    let (_, text) = folder(&object("apps/v1", "Deploymnet", "template: TEMPLATE")).run(PLAN);
    assert!(text.contains("Deploymnet") && !text.starts_with("No new node"), "{text}");
}

#[test]
fn a_test_hook_of_helms_gets_no_node() {
    let hook = |name: &str| {
        let annotated = format!("name: app, annotations: {{helm.sh/hook: {name}}}");
        nodes(&object("batch/v1", "Job", "template: TEMPLATE").replace("name: app", &annotated))
    };
    assert_eq!([hook("test"), hook("post-install")], [0, 1]);
}

#[test]
fn the_daemon_sets_of_eks_are_assumed_unless_the_user_gives_theirs() {
    let requested = |more: &[Value]| {
        let documents = [&[general_pool(&[]), deployment("web", 1, "1", "1Gi")], more].concat();
        Planned::with_flags("plan - --eks-daemon-sets", &documents).0["nodes"][0]["requests"]["cpu"].clone()
    };
    assert_eq!(requested(&[]), "1150m");
    let own = daemon_set("aws-node", "300m", "0").with("/metadata/namespace", "kube-system");
    assert_eq!(requested(&[own]), "1400m");
}

#[test]
fn a_scaled_job_with_no_most_has_that_of_keda() {
    let plan = folder(&object("keda.sh/v1alpha1", "ScaledJob", "jobTargetRef: {template: TEMPLATE}")).json(PLAN);
    assert_eq!(plan["atMost"]["pods"], 100);
}

#[test]
fn the_gpus_and_the_shared_selector_of_spark_count() {
    let refused = |spec: &str| {
        let plan = folder(&object("sparkoperator.k8s.io/v1beta2", "SparkApplication", spec)).json(PLAN);
        plan["unplaced"][0]["reason"].to_string()
    };
    assert!(refused("executor: {gpu: {name: nvidia.com/gpu, quantity: 1}}").contains("nvidia.com/gpu"));
    assert!(refused("executor: {cores: 1}, nodeSelector: {team: spark}").contains("team"));
}
