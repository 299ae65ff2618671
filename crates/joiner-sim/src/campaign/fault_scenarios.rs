//! Makes a scenario of the campaign harder: faulty nodes, real replies from EC2, and settings that real pools have.
//!
//! Most faults end with the others. A fault of one zone or one AWS service may last to the end of the run, and pods are
//! then added late, so that liveness is put to the test.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use joiner_api::{NodePool, Taint, TaintEffect, keys};
use joiner_ec2::Region;
use joiner_model::{Key, Kind};
use serde_json::{Value, json};

use super::{FAULTY_SECONDS, read, small_region};
use crate::{Action, ApiError, CloudFaults, NodeFaults, Scenario};

pub(super) const FAULTS_END: Duration = Duration::from_secs(FAULTY_SECONDS);
/// Faults hit this zone, because no volume or device is tied to it.
const BAD_ZONE: &str = "us-east-1a";
const SERVICES: [&str; 6] = ["iam", "ssm", "pricing", "eks", "sqs", "arc"];
const GPU: &str = "nvidia.com/gpu";

static REGION_WITH_GPUS: LazyLock<Arc<Region>> = LazyLock::new(|| small_region(&["g4dn.xlarge", "g4dn.12xlarge"]));

type FaultScenario = fn(&mut Scenario, &mut Rng);

/// Each fault scenario, with its chance as one in so many.
const FAULT_SCENARIOS: [(FaultScenario, u8); 14] = [
    (real_budgets, 2),
    (grace_periods, 5),
    (expiry, 6),
    (volumes, 5),
    (gpus, 6),
    (faulty_nodes, 3),
    (uneven_boots, 5),
    (real_fleet_replies, 4),
    (zonal_shift, 8),
    (slow_webhook, 6),
    (silent_connections, 6),
    (lost_claims, 10),
    (pause, 6),
    (lasting_fault, 4),
];

/// Each fault scenario has a random stream of its own, so that a change to one leaves the others as they were.
pub fn add_to(scenario: &mut Scenario, rng: &mut Rng) {
    for (add, one_in) in FAULT_SCENARIOS {
        let rng = &mut rng.fork();
        if rng.u8(..one_in) == 0 {
            add(scenario, rng);
        }
    }
}

pub(super) fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

/// A moment that leaves a short fault the time to end with the others.
pub(super) fn moment(rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..FAULTY_SECONDS * 800))
}

fn fault_duration(rng: &mut Rng) -> Duration {
    Duration::from_secs(rng.u64(15..150))
}

pub(super) fn pod_template(app: &str, cpu: &str) -> Value {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
    json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}})
}

pub(super) fn add_objects(scenario: &mut Scenario, documents: &[Value]) {
    let more = read(documents);
    scenario.manifests.workloads.extend(more.workloads);
    scenario.manifests.others.extend(more.others);
}

fn add_daemon_set(scenario: &mut Scenario, name: &str, template: Value) {
    let set = json!({"kind": "DaemonSet", "metadata": {"name": name}, "spec": {"template": template}});
    scenario.timeline.push((Duration::ZERO, Action::Apply(Box::new(read(&[set])))));
}

/// Edits the pool `default`, and each later version of it.
pub(super) fn edit_default_pool(scenario: &mut Scenario, edit: impl Fn(&mut NodePool)) {
    edit(&mut scenario.manifests.pools[0]);
    for (_, action) in &mut scenario.timeline {
        if let Action::ApplyPool(pool) = action {
            edit(pool);
        }
    }
}

/// Adds to whatever else is wrong with the cloud from one moment until another.
pub(super) fn add_cloud_fault(
    scenario: &mut Scenario,
    from: Duration,
    until: Duration,
    add: impl Fn(&mut CloudFaults),
) {
    for edge in [from, until] {
        let earlier = scenario.timeline.iter().filter_map(|(at, action)| match action {
            Action::Cloud(cloud_faults) if *at <= edge => Some((*at, cloud_faults)),
            _ => None,
        });
        let current =
            earlier.max_by_key(|(at, _)| *at).map(|(_, cloud_faults)| cloud_faults.clone()).unwrap_or_default();
        scenario.timeline.push((edge, Action::Cloud(current)));
    }
    for (at, action) in &mut scenario.timeline {
        if let Action::Cloud(cloud_faults) = action
            && (from..until).contains(at)
        {
            add(cloud_faults);
        }
    }
}

/// Sets node faults from this moment on, and drops any later ones that would replace them.
fn set_node_faults(scenario: &mut Scenario, from: Duration, node_faults: NodeFaults) {
    scenario.timeline.retain(|(at, action)| *at < from || !matches!(action, Action::Nodes(_)));
    scenario.timeline.push((from, Action::Nodes(node_faults)));
}

fn real_budgets(scenario: &mut Scenario, rng: &mut Rng) {
    let budgets = [
        json!([{"nodes": "10%"}]),
        json!([{"nodes": "34%"}]),
        json!([{"nodes": "50%"}, {"nodes": "1", "reasons": ["Drifted"]}]),
        json!([{"nodes": "100%"}, {"nodes": "0", "schedule": "5 0 * * *", "duration": "5m"}]),
    ];
    let budgets = pick(rng, &budgets);
    edit_default_pool(scenario, |pool| {
        pool.spec.disruption.budgets = serde_json::from_value(budgets.clone()).expect("the budgets are valid");
    });
}

fn grace_periods(scenario: &mut Scenario, rng: &mut Rng) {
    let period = pick(rng, &["45s", "5m"]);
    edit_default_pool(scenario, |pool| pool.spec.template.spec.termination_grace_period = Some(period.into()));
}

/// Only the claims that are made while the faults last are short-lived, or the cluster could never rest.
fn expiry(scenario: &mut Scenario, rng: &mut Rng) {
    for (at, lifetime) in [(Duration::ZERO, pick(rng, &["6m", "12m"])), (FAULTS_END, "720h")] {
        let patch = json!({"spec": {"template": {"spec": {"expireAfter": lifetime}}}});
        scenario.timeline.push((at, Action::Edit(Kind::NodePool, "default".into(), patch)));
    }
}

fn volumes(scenario: &mut Scenario, rng: &mut Rng) {
    let modes = json!(["ReadWriteOnce"]);
    let size = json!({"storage": "1Gi"});
    let claim = json!({"metadata": {"name": "data"}, "spec": {"accessModes": modes, "resources": {"requests": size}}});
    let spec = json!({"replicas": 2, "template": pod_template("db", "1"), "volumeClaimTemplates": [claim]});
    let mut documents = vec![json!({"kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec})];
    for name in ["data-db-0", "data-db-1"] {
        let zone = json!({"key": keys::ZONE, "operator": "In", "values": [pick(rng, &["us-east-1b", "us-east-1c"])]});
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}});
        let csi = json!({"driver": joiner_api::csi::EBS_DRIVER, "volumeHandle": name});
        let spec = json!({"accessModes": modes, "capacity": size, "csi": csi, "nodeAffinity": affinity});
        documents.push(json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
        let metadata = json!({"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
        let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
        documents.push(json!({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}));
    }
    scenario.manifests.supporting.storage = read(&documents).supporting.storage;
    add_objects(scenario, &documents);
    if rng.bool() {
        scenario.timeline.push((moment(rng), Action::StaleAttachment));
        // Each node of that moment then takes five minutes to go, and the budget may let only one go at a time.
        scenario.duration += 4 * FAULTS_END;
    }
    scenario.timeline.push((moment(rng), Action::DeleteNode));
}

/// The device plugin has the tolerations of NVIDIA's chart. More GPUs are wanted after one has been sick.
fn gpus(scenario: &mut Scenario, rng: &mut Rng) {
    scenario.region = REGION_WITH_GPUS.clone();
    scenario.device_plugin = Some("plugin".into());
    let mut plugin = pod_template("plugin", "0");
    plugin["spec"]["tolerations"] = json!([{"key": GPU, "operator": "Exists"}]);
    add_daemon_set(scenario, "plugin", plugin);
    let mut template = pod_template("training", "1");
    template["spec"]["containers"][0]["resources"]["limits"] = json!({GPU: pick(rng, &[1, 1, 4])});
    let spec = json!({"replicas": 1, "template": template});
    add_objects(scenario, &[json!({"kind": "Deployment", "metadata": {"name": "training"}, "spec": spec})]);
    let sick_at = moment(rng);
    scenario.timeline.push((sick_at, Action::SickDevice { lasts: fault_duration(rng) }));
    let more = Action::Scale { workload: Key::new("default", "training"), replicas: 2 };
    scenario.timeline.push((sick_at + fault_duration(rng), more));
    if rng.u8(..3) == 0 {
        let only_types = Some("g4dn.*".into());
        let faulty = NodeFaults { only_next: Some(1), only_types, lacks_devices: true, ..NodeFaults::default() };
        set_node_faults(scenario, Duration::ZERO, faulty);
    }
}

fn faulty_nodes(scenario: &mut Scenario, rng: &mut Rng) {
    let one = NodeFaults { only_next: Some(1), ..NodeFaults::default() };
    let extra_taint = Some(Taint::new("example.com/surprise", TaintEffect::NoSchedule));
    let node_faults = match rng.u8(..6) {
        0 => NodeFaults { never_join: true, ..one },
        1 => NodeFaults { never_ready: true, ..one },
        2 => NodeFaults { extra_taint, ..one },
        3 => NodeFaults {
            extra_taint,
            extra_taint_for: Some(Duration::from_secs(rng.u64(5..60))),
            ..NodeFaults::default()
        },
        4 => NodeFaults { static_pod_cpu: Some(pick(rng, &[200, 1000])), ..NodeFaults::default() },
        _ => {
            let mut agent = pod_template("late", pick(rng, &["200m", "1"]));
            agent["spec"]["nodeSelector"] = json!({"example.com/discovered": "true"});
            agent["spec"]["priority"] = json!(pick(rng, &[0, 1000]));
            add_daemon_set(scenario, "late", agent);
            NodeFaults { late_label: Some(("example.com/discovered".into(), "true".into())), ..NodeFaults::default() }
        }
    };
    let from = if rng.bool() { Duration::ZERO } else { moment(rng) };
    set_node_faults(scenario, from, node_faults);
}

fn uneven_boots(scenario: &mut Scenario, rng: &mut Rng) {
    scenario.boot = (Duration::from_secs(15), Duration::from_secs(rng.u64(60..240)));
}

fn real_fleet_replies(scenario: &mut Scenario, rng: &mut Rng) {
    let errors = [
        ("RequestLimitExceeded", "Request limit exceeded."),
        ("InvalidParameterValue", "Value (nodes) for parameter iamInstanceProfile.name is invalid."),
        ("InternalError", "An internal error has occurred."),
    ];
    let (code, message) = pick(rng, &errors);
    let service = pick(rng, &SERVICES);
    let from = moment(rng);
    let until = from + fault_duration(rng);
    match rng.u8(..4) {
        0 => add_cloud_fault(scenario, from, until, |all| all.fleet_error = Some(ApiError::new(code, message))),
        1 => add_cloud_fault(scenario, from, FAULTS_END, |all| all.refusing_zones = vec![BAD_ZONE.into()]),
        2 => add_cloud_fault(scenario, from, FAULTS_END, |all| all.down_services = vec![service.into()]),
        _ => add_cloud_fault(scenario, Duration::ZERO, FAULTS_END, |all| all.repeats_are_empty = true),
    }
}

fn zonal_shift(scenario: &mut Scenario, rng: &mut Rng) {
    let zone = pick(rng, &[BAD_ZONE, "us-east-1b"]);
    add_cloud_fault(scenario, moment(rng), FAULTS_END, |all| all.shifted = vec![zone.into()]);
}

fn slow_webhook(scenario: &mut Scenario, rng: &mut Rng) {
    let at = moment(rng);
    scenario
        .timeline
        .push((at, Action::SlowEvictions { lasts: fault_duration(rng), timeout: Duration::from_secs(10) }));
    scenario.timeline.push((at, Action::DeleteNode));
}

/// Pods come or go while the controller cannot see it.
fn silent_connections(scenario: &mut Scenario, rng: &mut Rng) {
    let at = moment(rng);
    scenario.timeline.push((at, Action::SilentConnections));
    let scale = Action::Scale { workload: Key::new("default", "app0"), replicas: rng.usize(..10) };
    scenario.timeline.push((at + Duration::from_secs(rng.u64(..30)), scale));
}

fn lost_claims(scenario: &mut Scenario, rng: &mut Rng) {
    scenario.timeline.push((moment(rng), Action::LoseClaims));
    // With more orphans than this, none is collected until a person has looked.
    scenario.settings.max_orphans = 100;
}

fn pause(scenario: &mut Scenario, rng: &mut Rng) {
    scenario.timeline.push((moment(rng), Action::Pause(true)));
    scenario.timeline.push((FAULTS_END + Duration::from_secs(rng.u64(..600)), Action::Pause(false)));
}

/// The fault begins once the class has had time to be resolved, since nothing can launch before that.
fn lasting_fault(scenario: &mut Scenario, rng: &mut Rng) {
    scenario.duration += 2 * FAULTS_END;
    let from = FAULTS_END + Duration::from_secs(360);
    let never = scenario.duration * 2;
    let service = pick(rng, &SERVICES);
    let in_zone = NodeFaults { only_zone: Some(BAD_ZONE.into()), ..NodeFaults::default() };
    match rng.u8(..6) {
        0 => set_node_faults(scenario, from, NodeFaults { never_join: true, ..in_zone }),
        1 => set_node_faults(scenario, from, NodeFaults { never_ready: true, ..in_zone }),
        2 => add_cloud_fault(scenario, from, never, |all| all.refusing_zones = vec![BAD_ZONE.into()]),
        3 => add_cloud_fault(scenario, from, never, |all| all.sold_out = vec![format!("*/{BAD_ZONE}/*")]),
        _ => add_cloud_fault(scenario, from, never, |all| all.down_services = vec![service.into()]),
    }
    if rng.bool() {
        scenario.timeline.push((from + Duration::from_secs(5), Action::Crash { down_for: Duration::from_secs(15) }));
    }
    let more = Action::Scale { workload: Key::new("default", "app0"), replicas: rng.usize(10..14) };
    scenario.timeline.push((from + Duration::from_secs(60), more));
}
