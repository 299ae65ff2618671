//! Writes the log: one JSON object to a line, with Karpenter's keys. It takes the engine's reports from `executor`, and
//! the runtime's own messages from `tracing`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::Write;
use std::sync::{Mutex, OnceLock};

use anyhow::Context;
use joiner_engine::{Level, Report};
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::flags::Flags;

struct Log {
    min_level: Level,
    outputs: Mutex<Vec<Box<dyn Write + Send>>>,
    recent: Mutex<MessageCounts>,
}

/// How often each message has come in one second.
#[derive(Default)]
struct MessageCounts {
    second: i64,
    counts: BTreeMap<String, u32>,
}

impl Log {
    /// In each second, the first hundred lines of a message are kept, and then every hundredth.
    fn keeps(&self, message: &str, second: i64) -> bool {
        let mut recent = self.recent.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if recent.second != second {
            *recent = MessageCounts { second, counts: BTreeMap::new() };
        }
        let count = recent.counts.entry(message.into()).or_default();
        *count += 1;
        *count <= 100 || count.is_multiple_of(100)
    }
}

static LOG: OnceLock<Log> = OnceLock::new();

pub fn start(flags: &Flags) -> anyhow::Result<()> {
    let open = |path: &String| -> anyhow::Result<Box<dyn Write + Send>> {
        Ok(match path.as_str() {
            "stdout" => Box::new(std::io::stdout()),
            "stderr" => Box::new(std::io::stderr()),
            _ => Box::new(
                std::fs::File::options()
                    .create(true)
                    .append(true)
                    .open(path)
                    .with_context(|| format!("--log-output-paths: cannot open {path}"))?,
            ),
        })
    };
    let min_level = match flags.log_level.as_str() {
        "debug" => Level::Debug,
        "error" => Level::Error,
        _ => Level::Info,
    };
    let outputs = Mutex::new(flags.log_output_paths.iter().map(open).collect::<Result<_, _>>()?);
    LOG.get_or_init(|| Log { min_level, outputs, recent: Mutex::default() });
    Ok(tracing_subscriber::registry().with(OwnEvents).try_init()?)
}

fn write(level: Level, mut fields: Map<String, Value>) {
    let Some(log) = LOG.get().filter(|log| level >= log.min_level) else { return };
    let level = match level {
        Level::Debug => "DEBUG",
        Level::Info => "INFO",
        Level::Error => "ERROR",
    };
    let message = fields.remove("message").unwrap_or_default();
    if !log.keeps(message.as_str().unwrap_or_default(), jiff::Timestamp::now().as_second()) {
        return;
    }
    fields.insert("commit".into(), crate::COMMIT.into());
    let rest: String = fields.iter().map(|(key, value)| format!(",{}:{value}", json!(key))).collect();
    let line = format!(
        "{{\"level\":\"{level}\",\"time\":\"{:.3}\",\"logger\":\"controller\",\"message\":{message}{rest}}}\n",
        jiff::Timestamp::now()
    );
    for output in log.outputs.lock().iter_mut().flat_map(|outputs| outputs.iter_mut()) {
        // A full disk or a closed pipe must not stop the controller.
        let _ = output.write_all(line.as_bytes());
    }
}

pub(crate) fn report(report: &Report) {
    if LOG.get().is_none_or(|log| report.level < log.min_level) {
        return;
    }
    let mut fields: Map<String, Value> =
        report.fields.iter().map(|(key, value)| (key.to_string(), json!(value))).collect();
    fields.insert("message".into(), json!(report.message));
    if let Some(controller) = report.controller {
        fields.insert("controller".into(), controller.into());
    }
    if let Some(subject) = &report.subject {
        let name = subject.key.name();
        let namespace = subject.key.namespace();
        fields.insert(
            subject.kind.to_string(),
            if namespace.is_empty() { json!({"name": name}) } else { json!({"name": name, "namespace": namespace}) },
        );
    }
    if !report.detail.is_empty() {
        fields.insert(if report.level == Level::Error { "error" } else { "detail" }.into(), json!(report.detail));
    }
    write(report.level, fields);
}

/// Logs only Joiner's own `tracing` events, because those of libraries repeat the errors that they return.
struct OwnEvents;

impl<S: tracing::Subscriber> Layer<S> for OwnEvents {
    fn enabled(&self, metadata: &tracing::Metadata, _: tracing_subscriber::layer::Context<S>) -> bool {
        metadata.target().starts_with("joiner")
    }

    fn on_event(&self, event: &tracing::Event, _: tracing_subscriber::layer::Context<S>) {
        let mut fields = Fields(Map::new());
        event.record(&mut fields);
        let level = match *event.metadata().level() {
            tracing::Level::ERROR | tracing::Level::WARN => Level::Error,
            tracing::Level::INFO => Level::Info,
            _ => Level::Debug,
        };
        write(level, fields.0);
    }
}

struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), json!(value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
