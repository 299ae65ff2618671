//! Records the engine's reports as Kubernetes Events, for `executor`. Nothing depends on an Event, so some are dropped
//! when they come faster than the API server should take them.

use joiner_api::Time;
use joiner_engine::{Level, Report};
use serde_json::json;
use tokio::sync::mpsc::{Sender, channel};

use crate::{Api, Pacer};

pub struct Events {
    ordinary: Sender<Report>,
    /// Every pod gets a nomination, so these have their own queue and cannot crowd out the rest.
    nominations: Sender<Report>,
    /// Every node has several condition transitions, so these have their own queue too.
    transitions: Sender<Report>,
}

impl Events {
    pub fn start(api: &Api) -> Self {
        Self {
            ordinary: start_queue(api.with_own_turn(), 1000, Pacer::new(50, 20)),
            nominations: start_queue(api.with_own_turn(), 10, Pacer::new(10, 5)),
            transitions: start_queue(api.with_own_turn(), 1000, Pacer::new(10, 5)),
        }
    }

    /// Returns false if the Event was dropped.
    pub fn record(&self, report: Report) -> bool {
        let queue = match report.event.as_deref() {
            _ if report.message == Report::TRANSITION => &self.transitions,
            Some("Nominated") => &self.nominations,
            _ => &self.ordinary,
        };
        let also_about =
            report.also_about.clone().map(|also_about| Report { subject: Some(also_about), ..report.clone() });
        [report].into_iter().chain(also_about).all(|report| queue.try_send(report).is_ok())
    }
}

fn start_queue(api: Api, length: usize, pacer: Pacer) -> Sender<Report> {
    let (sender, mut queue) = channel::<Report>(length);
    tokio::spawn(async move {
        while let Some(report) = queue.recv().await {
            let Some(subject) = &report.subject else { continue };
            pacer.wait().await;
            let name = subject.key.name();
            let namespace = subject.key.namespace();
            let now = Time::now();
            let message = if report.detail.is_empty() { report.message } else { &report.detail };
            let event = json!({
                "metadata": {"generateName": format!("{name}-")},
                "involvedObject": {"apiVersion": subject.kind.api_version(), "kind": subject.kind.to_string(), "name": name, "namespace": namespace, "uid": subject.uid},
                "reason": report.event,
                "message": message.chars().take(1000).collect::<String>(),
                "type": if report.level == Level::Error { "Warning" } else { "Normal" },
                "source": {"component": "karpenter"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            });
            let path =
                format!("/api/v1/namespaces/{}/events", if namespace.is_empty() { "default" } else { namespace });
            if let Err(error) = api.json("POST", &path, Some(&event)).await {
                tracing::debug!(%error, "could not record an event");
                tokio::time::sleep(error.retry_after).await;
            }
        }
    });
    sender
}
