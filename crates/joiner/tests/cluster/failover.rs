//! Two replicas and one lease.

use std::process::Command;
use std::sync::Arc;

use clap::Parser;
use joiner_ec2::{Provider, ProviderSettings};
use joiner_runtime::Api;
use joiner_runtime::flags::Flags;
use joiner_sim::{FakeAws, NodeFaults, node_manifest};
use joiner_testkit::*;
use tokio::runtime::Runtime;

use crate::controller::{CLAIMS, PODS, condition, http_get};
use crate::plane::{ControlPlane, eventually};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/karpenter-leader-election";

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    flags: Flags,
}

/// Replicas run in this process, so that they can share a cloud. Dropping one is as abrupt as a kill.
struct Replica(Option<Runtime>);

impl Drop for Replica {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn replica(plane: &ControlPlane, aws: &Arc<FakeAws>) -> Replica {
    let flags =
        Line::parse_from(["joiner", "--bind-address=127.0.0.1", "--metrics-port=0", "--health-probe-port=0"]).flags;
    let settings =
        ProviderSettings { region: REGION.region.clone(), cluster_name: "test".into(), ..Default::default() };
    let (runtime, cloud, kubeconfig) =
        (Runtime::new().unwrap(), Provider::new(aws.clone(), settings), plane.folder.path().join("kubeconfig"));
    runtime.spawn(async move {
        joiner_runtime::run(&flags, Api::from_kubeconfig(Some(&kubeconfig), None).await?, std::sync::Arc::new(cloud))
            .await
    });
    Replica(Some(runtime))
}

#[tokio::test]
async fn a_failover_in_mid_launch_doubles_and_loses_nothing() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let aws = Arc::new(FakeAws::new(REGION.clone(), "i-", 0));
    aws.withhold_answers(true);
    for object in [class(), general_pool(&[]), one_per_node("web", 4)] {
        plane.create(&object).await;
    }
    let leader = replica(&plane, &aws);
    eventually("the leader has launched", async || (aws.running().len() == 4).then_some(())).await;
    let _standby = replica(&plane, &aws);
    assert!(plane.list(CLAIMS).await.iter().all(|claim| claim["status"]["providerID"].is_null()));
    drop(leader);
    aws.withhold_answers(false);
    for (instance, user_data) in aws.running() {
        plane.create(&node_manifest(&REGION, &instance, &user_data, None, &NodeFaults::default()).unwrap()).await;
    }
    eventually("every pod is bound", async || {
        plane.list(PODS).await.iter().all(|pod| pod["spec"]["nodeName"].is_string()).then_some(())
    })
    .await;
    let claims = plane.list(CLAIMS).await;
    assert_eq!((aws.running().len(), claims.len()), (4, 4));
    assert!(claims.iter().all(|claim| condition(claim, "Registered")["status"] == "True"));
}

#[tokio::test]
async fn a_leader_that_is_told_to_stop_hands_the_lease_over() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let mut first = plane.start_as("first", &[]);
    plane.has_logged("first", "became leader").await;
    let second = plane.start_as("second", &[]);
    eventually("the standby is ready", async || http_get(second.probes, "/readyz").contains("200 OK").then_some(()))
        .await;
    assert!(!plane.log_of("second").contains("became leader"));
    let holder = async || plane.api.json("GET", LEASE, None).await.unwrap()["spec"]["holderIdentity"].take();
    let before = holder().await;
    Command::new("kill").arg(first.process.0.id().to_string()).status().unwrap();
    assert!(eventually("it exits", async || first.process.0.try_wait().unwrap()).await.success());
    assert_ne!(holder().await, before, "the lease was left to lapse");
    plane.has_logged("second", "became leader").await;
}
