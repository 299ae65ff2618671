//! Carries out the engine's effects. Dropping the executor abandons every call that has not ended.
//! `leader` starts each effect here, and gets the replies through the same inbox as the watches' changes.

use std::sync::Arc;
use std::time::Instant;

use joiner_api::{KarpenterVersion, Time};
use joiner_engine::cloud::{Cause, CloudCall, CloudReply, CloudResult};
use joiner_engine::{Effect, Input, KubeReply, Measure, Reply, Sample, Settings, SolverResult};
use tokio::sync::mpsc::Sender;
use tokio::task::JoinSet;

use crate::decoding::SharedDecoder;
use crate::events::Events;
use crate::requests::Requests;
use crate::version::has_label;
use crate::{Api, Change, Cloud, logging, record};

pub struct Executor {
    requests: Arc<Requests>,
    cloud: Cloud,
    events: Option<Events>,
    is_shadow: bool,
    karpenter_version: KarpenterVersion,
    changes: Sender<Change>,
    tasks: JoinSet<()>,
}

impl Executor {
    /// Replies go to `changes`.
    pub fn new(api: &Api, decoder: SharedDecoder, cloud: Cloud, settings: &Settings, changes: Sender<Change>) -> Self {
        let is_shadow = settings.is_shadow;
        Self {
            requests: Arc::new(Requests::new(api.clone(), decoder)),
            cloud,
            events: (!is_shadow).then(|| Events::start(api)),
            is_shadow,
            karpenter_version: settings.karpenter_version,
            changes,
            tasks: JoinSet::new(),
        }
    }

    pub fn forget_finished(&mut self) {
        while self.tasks.try_join_next().is_some() {}
    }

    pub fn note_pod_count(&self, pods: usize) {
        self.requests.note_pod_count(pods);
    }

    pub fn start(&mut self, effect: Effect, now: Time) {
        let requests = self.requests.clone();
        let cloud = self.cloud.clone();
        match effect {
            Effect::Kube(request_id, call) if self.is_shadow && !call.is_read() => {
                let refusal = KubeReply::Rejected { code: 403, message: "shadow mode writes nothing".into() };
                self.spawn(request_id, std::future::ready(Reply::Kube(refusal)));
            }
            Effect::Kube(request_id, call) => {
                self.spawn(request_id, async move { Reply::Kube(requests.execute(call).await) })
            }
            Effect::Cloud(request_id, call) => {
                let version = self.karpenter_version;
                self.spawn(request_id, async move { Reply::Cloud(measured(&cloud, call, now, version).await) })
            }
            Effect::Solve(request_id, job) => {
                self.spawn(request_id, async move {
                    Reply::Solved(
                        tokio::task::spawn_blocking(|| job.run()).await.unwrap_or_else(|_| SolverResult::lost()),
                    )
                });
            }
            Effect::Record(mut sample) => {
                sample.labels.retain(|(label, _)| has_label(self.karpenter_version, &sample.name, label));
                record(sample);
            }
            Effect::Report(report) => {
                logging::report(&report);
                if report.event.is_some() && self.events.as_ref().is_some_and(|events| !events.record(*report)) {
                    record(Sample::new(Measure::Counter, "joiner_events_dropped_total", &[], 1.0));
                }
            }
        }
    }

    fn spawn(&mut self, request_id: joiner_engine::RequestId, work: impl Future<Output = Reply> + Send + 'static) {
        let changes = self.changes.clone();
        self.tasks.spawn(async move {
            // Nobody listens once the lease is lost.
            let _ = changes.send(Change::Input(Input::Replied(request_id, work.await))).await;
        });
    }
}

/// Measures a call under the names of the methods of Karpenter's cloud provider.
async fn measured(cloud: &Cloud, call: CloudCall, now: Time, version: KarpenterVersion) -> CloudResult {
    let batchers = &cloud.info().batchers;
    let (controller, method, batch) = match &call {
        CloudCall::Launch { count, .. } => ("nodeclaim.lifecycle", "Create", Some((batchers.launch, *count))),
        CloudCall::Inspect(all) if all.iter().any(|query| query.terminate) => {
            ("node.termination", "Delete", Some((batchers.terminate, all.len())))
        }
        CloudCall::Inspect(all) => ("node.termination", "Get", Some((batchers.describe, all.len()))),
        CloudCall::List { .. } => ("instance.garbagecollection", "List", None),
        CloudCall::Resolve(..) => ("nodeclass", "GetInstanceTypes", None),
        _ => return cloud.execute(call, now).await,
    };
    if let Some((batcher, size)) = batch {
        record(Sample::new(
            Measure::Histogram,
            "karpenter_cloudprovider_batcher_batch_size",
            &[("batcher", batcher)],
            size as f64,
        ));
    }
    let began = Instant::now();
    let result = cloud.execute(call, now).await;
    let other_error = match version {
        KarpenterVersion::V1_14 => "",
        KarpenterVersion::V1_15 => "unknown",
    };
    let error = match &result {
        Ok(CloudReply::Launched { instances, failures }) if instances.is_empty() => {
            Some(if failures.iter().all(|each| matches!(each.cause, Cause::InsufficientCapacity | Cause::Quota)) {
                "InsufficientCapacityError"
            } else {
                other_error
            })
        }
        Ok(CloudReply::InstanceStates { refusals, .. }) if !refusals.is_empty() => Some(other_error),
        Ok(_) => None,
        Err(_) => Some(other_error),
    };
    let labels = [
        ("controller", controller),
        ("method", method),
        ("provider", cloud.info().name),
        ("error", error.unwrap_or_default()),
    ];
    record(Sample::new(
        Measure::Histogram,
        "karpenter_cloudprovider_duration_seconds",
        &labels[..3],
        began.elapsed().as_secs_f64(),
    ));
    if error.is_some() {
        record(Sample::new(Measure::Counter, "karpenter_cloudprovider_errors_total", &labels, 1.0));
    }
    result
}
