//! Large made-up workloads, each with three DaemonSets. The same count always gives the same pods.

use fastrand::Rng;
use joiner_api::keys::{HOSTNAME, ZONE};
use serde_json::{Value, json};

use crate::{With, affinity, daemon_set, deployment, spread};

fn with_daemons(workloads: impl IntoIterator<Item = Value>) -> Vec<Value> {
    [daemon_set("cni", "50m", "64Mi"), daemon_set("proxy", "100m", "64Mi"), daemon_set("logs", "100m", "256Mi")]
        .into_iter()
        .chain(workloads)
        .collect()
}

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// A few large services and many small ones. A quarter spread over zones, and some keep to one pod a node.
pub fn services(pods: usize) -> Vec<Value> {
    const MILLICORES: [usize; 20] =
        [100, 100, 100, 250, 250, 250, 250, 250, 500, 500, 500, 500, 500, 1000, 1000, 1000, 1000, 2000, 2000, 4000];
    let rng = &mut Rng::with_seed(1);
    let mut left = pods;
    let mut all = Vec::new();
    while left > 0 {
        let app = format!("svc-{}", all.len());
        let replicas = ((2.0 / (1.0 - rng.f64()).powf(1.11)) as usize).min(200).min(left);
        let cpu = pick(rng, &MILLICORES);
        let plain =
            deployment(&app, replicas, &format!("{cpu}m"), &format!("{}Mi", (cpu * 512 / 1000) << rng.u32(..5)));
        all.push(match rng.u8(..20) {
            0..5 => plain.pod("topologySpreadConstraints", json!([spread(&app, ZONE, 1)])),
            5..7 if replicas <= 12 => plain.pod("affinity", affinity("podAntiAffinity", &app, HOSTNAME)),
            _ => plain,
        });
        left -= replicas;
    }
    with_daemons(all)
}

/// Services of 20 pods, four in five of them with a rule that relates their pods.
pub fn topology(pods: usize) -> Vec<Value> {
    let rng = &mut Rng::with_seed(1);
    with_daemons((0..pods / 20).map(|index| {
        let app = format!("svc-{index}");
        let plain = deployment(
            &app,
            20,
            pick(rng, &["100m", "250m", "500m", "1", "1500m"]),
            pick(rng, &["100Mi", "256Mi", "512Mi", "1Gi", "2Gi", "4Gi"]),
        );
        match index % 5 {
            0 => plain,
            1 => plain.pod("topologySpreadConstraints", json!([spread(&app, ZONE, 1)])),
            2 => plain.pod("topologySpreadConstraints", json!([spread(&app, HOSTNAME, 2)])),
            3 => plain.pod("affinity", affinity("podAffinity", &app, ZONE)),
            _ => plain.pod("affinity", affinity("podAntiAffinity", &app, HOSTNAME)),
        }
    }))
}

/// Builds a workload in which no two pods request the same.
pub fn unique(pods: usize) -> Vec<Value> {
    let rng = &mut Rng::with_seed(1);
    with_daemons((0..pods).map(|index| {
        deployment(
            &format!("job-{index}"),
            1,
            &format!("{}m", rng.usize(50..4000)),
            &format!("{}Ki", rng.usize(64..16_384) * 1024 + index % 1024),
        )
    }))
}
