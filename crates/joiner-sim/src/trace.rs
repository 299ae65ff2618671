//! A record of all that a controller sends, with the virtual time of each item. A change that only moves code leaves
//! every trace the same.
//!
//! Each line is spelled out here from what would go over the wire, so renaming a Rust type or field changes no trace.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hasher};

use joiner_api::Time;
use joiner_engine::{Effect, Engine, KubeCall, Level, Measure, Report, Sample, Subject};

#[derive(Clone, Debug, Default)]
pub struct Trace {
    hasher: DefaultHasher,
    /// The lines themselves, if they are kept.
    text: Option<String>,
}

impl Trace {
    /// A trace that keeps its lines as well as their digest, so that two can be compared with `diff`.
    pub fn with_lines() -> Self {
        Self { text: Some(String::new()), ..Self::default() }
    }

    /// Digests can be compared only between builds by the same compiler.
    pub fn digest(&self) -> u64 {
        self.hasher.finish()
    }

    pub fn lines(&self) -> &str {
        self.text.as_deref().unwrap_or_default()
    }

    pub fn record(&mut self, now: Time, item: &str) {
        let line = format!("{} {item}\n", now.0);
        self.hasher.write(line.as_bytes());
        if let Some(text) = &mut self.text {
            text.push_str(&line);
        }
    }

    /// A call to the cloud shows here only by its place in the order. Its requests are recorded when they reach AWS.
    pub fn record_effects(&mut self, now: Time, effects: &[Effect]) {
        for effect in effects {
            let item = match effect {
                Effect::Kube(_, call) => request_line(call),
                Effect::Cloud(..) => "cloud call".into(),
                Effect::Solve(..) => "solver job".into(),
                Effect::Report(report) => report_line(report),
                Effect::Record(sample) => sample_line(sample),
            };
            self.record(now, &item);
        }
    }

    pub fn record_gauges(&mut self, now: Time, engine: &Engine) {
        engine.gauges(&mut |name, labels, value| {
            let labels = labels.iter().copied();
            self.record(now, &format!("gauge {name}{} {value}", pairs(labels)));
        });
    }
}

fn pairs<'a>(all: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut text = String::new();
    for (name, value) in all {
        _ = write!(text, " {name}={value}");
    }
    text
}

fn request_line(call: &KubeCall) -> String {
    match call {
        KubeCall::Get { kind, key } => format!("GET {kind} {key}"),
        KubeCall::List { kind, node } => format!("LIST {kind} {}", node.clone().unwrap_or_default()),
        KubeCall::CreateClaim(claim) => format!("POST NodeClaim {} {}", claim.key(), claim.body()),
        KubeCall::Patch { kind, key, status: false, body } => format!("PATCH {kind} {key} {body}"),
        KubeCall::Patch { kind, key, status: true, body } => format!("PATCH {kind} {key}/status {body}"),
        KubeCall::Delete { kind, key, uid, grace_seconds } => {
            format!("DELETE {kind} {key} {uid} {}", serde_json::json!(grace_seconds))
        }
        KubeCall::Evict { key, uid, resource_version } => format!("POST Pod {key}/eviction {uid} {resource_version:?}"),
        KubeCall::Read(path) => format!("GET {path}"),
        KubeCall::ReadTemplate { plural, key } => format!("GET {plural} {key}"),
        KubeCall::Remove(path) => format!("DELETE {path}"),
        KubeCall::MaySteer => "POST SelfSubjectAccessReview".into(),
    }
}

fn report_line(report: &Report) -> String {
    let level = match report.level {
        Level::Debug => "DEBUG",
        Level::Info => "INFO",
        Level::Error => "ERROR",
    };
    let object = |subject: &Option<Subject>| match subject {
        Some(Subject { kind, key, uid }) => format!("{kind} {key} {uid}"),
        None => String::new(),
    };
    let parts = [
        report.controller.unwrap_or_default(),
        report.message,
        &object(&report.subject),
        &object(&report.also_about),
        report.event.as_deref().unwrap_or_default(),
        &report.detail,
        &pairs(report.fields.iter().map(|(name, value)| (*name, value.as_str()))),
    ];
    format!("{level} {}", parts.join(" | "))
}

fn sample_line(sample: &Sample) -> String {
    let measure = match sample.measure {
        Measure::Counter => "counter",
        Measure::Histogram => "histogram",
        Measure::Summary => "summary",
    };
    let labels = pairs(sample.labels.iter().map(|(name, value)| (*name, value.as_str())));
    format!("{measure} {}{labels} {}", sample.name, sample.value)
}
