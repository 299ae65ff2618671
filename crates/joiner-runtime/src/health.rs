//! The probes and the metrics endpoint.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use tokio::net::TcpListener;

use crate::flags::Flags;
use crate::metrics::Metrics;

/// The loop turns every few seconds even when idle.
const STALLED_AFTER: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Vitals {
    pub metrics: Metrics,
    /// `None` on a standby.
    pub last_turn: Option<Instant>,
    /// Why Joiner is not ready, by source.
    problems: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Vitals>>);

impl Health {
    pub fn vitals(&self) -> MutexGuard<'_, Vitals> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Logs each change.
    pub fn set_problem(&self, source: &str, problem: Option<String>) {
        let problems = &mut self.vitals().problems;
        match problem {
            Some(problem) if problems.get(source) != Some(&problem) => {
                tracing::error!(error = problem, "not ready");
                problems.insert(source.into(), problem);
            }
            None if problems.remove(source).is_some() && problems.is_empty() => tracing::info!("ready"),
            _ => {}
        }
    }

    /// Forgets all that only a leader knows.
    pub fn stand_by(&self) {
        let mut vitals = self.vitals();
        (vitals.last_turn, vitals.problems) = (None, BTreeMap::new());
        vitals.metrics.replace_gauges([]);
    }

    pub fn set_loading(&self) {
        self.vitals().problems.insert("loading".into(), "the cluster has not been listed yet".into());
    }

    pub async fn serve(&self, flags: &Flags) -> anyhow::Result<()> {
        let (live, ready, metrics) = (self.clone(), self.clone(), self.clone());
        let verdict = |problems: Vec<String>| match problems.is_empty() {
            true => (StatusCode::OK, "ok\n".to_owned()),
            false => (StatusCode::INTERNAL_SERVER_ERROR, problems.join("\n") + "\n"),
        };
        let stalled = move || {
            live.vitals()
                .last_turn
                .filter(|turn| turn.elapsed() > STALLED_AFTER)
                .map(|_| "the loop has stalled".to_owned())
        };
        let probes = Router::new()
            .route("/healthz", get(move || std::future::ready(verdict(stalled().into_iter().collect()))))
            .route(
                "/readyz",
                get(move || std::future::ready(verdict(ready.vitals().problems.values().cloned().collect()))),
            );
        let content_type = [(http::header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
        let scrapes = Router::new().route(
            "/metrics",
            get(move || std::future::ready((content_type.clone(), metrics.vitals().metrics.text()))),
        );
        for (flag, port, routes) in
            [("--health-probe-port", flags.health_probe_port, probes), ("--metrics-port", flags.metrics_port, scrapes)]
        {
            let listener = TcpListener::bind((flags.bind_address, port))
                .await
                .with_context(|| format!("cannot listen on port {port}; choose another with {flag}"))?;
            tokio::spawn(async move { axum::serve(listener, routes).await });
        }
        Ok(())
    }
}
