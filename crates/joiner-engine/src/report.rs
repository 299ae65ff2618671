//! Defines log lines, Events and measurements. The engine only describes them, and its driver delivers them.

use std::borrow::Cow;
use std::time::Duration;

use joiner_api::{Meta, NodeClaim, NodePool};
use joiner_model::{Key, Kind, Node, PlannedNode, Pod, Snapshot};

use crate::protocol::Effect;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Debug,
    Info,
    Error,
}

/// The object that a report is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
}

impl Subject {
    pub(crate) fn of(kind: Kind, meta: &Meta) -> Self {
        Self { kind, key: meta.into(), uid: meta.uid.clone() }
    }
}

/// Something that happened, or the reason why it does not.
#[derive(Clone, Debug)]
pub struct Report {
    /// An Event made from an error is a warning.
    pub level: Level,
    /// The message is a fixed phrase, so that the log can be searched for it.
    pub message: &'static str,
    pub subject: Option<Subject>,
    pub detail: String,
    pub fields: Vec<(&'static str, String)>,
    /// The reason of the Event to record, if any.
    pub event: Option<Cow<'static, str>>,
    /// Another object that gets the same Event.
    pub also_about: Option<Subject>,
    /// Karpenter's name for the loop that it comes from, if it comes from one.
    pub controller: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    Counter,
    Histogram,
    Summary,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub measure: Measure,
    pub name: Cow<'static, str>,
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

impl Sample {
    pub fn new(
        measure: Measure,
        name: impl Into<Cow<'static, str>>,
        labels: &[(&'static str, &str)],
        value: f64,
    ) -> Self {
        Self {
            measure,
            name: name.into(),
            labels: labels.iter().map(|(key, value)| (*key, value.to_string())).collect(),
            value,
        }
    }
}

pub(crate) fn count(name: impl Into<Cow<'static, str>>, labels: &[(&'static str, &str)]) -> Effect {
    Effect::Record(Sample::new(Measure::Counter, name, labels, 1.0))
}

pub(crate) fn timing(name: impl Into<Cow<'static, str>>, labels: &[(&'static str, &str)], span: Duration) -> Effect {
    Effect::Record(Sample::new(Measure::Histogram, name, labels, span.as_secs_f64()))
}

pub(crate) fn summary(name: &'static str, labels: &[(&'static str, &str)], span: Duration) -> Effect {
    Effect::Record(Sample::new(Measure::Summary, name, labels, span.as_secs_f64()))
}

/// A metric's label is empty if the claim lacks the label that it is copied from.
pub(crate) fn claim_label<'a>(claim: &'a NodeClaim, key: &str) -> &'a str {
    claim.metadata.label(key).unwrap_or_default()
}

/// How the claim's own `terminationGracePeriod` bounds its drain.
pub(crate) fn termination_mode(claim: &NodeClaim) -> &'static str {
    match claim.termination_grace_period() {
        None => "graceful",
        Some(Duration::ZERO) => "forceful",
        Some(_) => "eventual",
    }
}

/// The first few of some names, for a message.
pub(crate) fn some_of<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    first_few(5, names)
}

/// Lists up to `max` names, and says how many more there are.
pub fn first_few<T: ToString>(max: usize, names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(max).map(|name| name.to_string()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The offerings of the first few planned nodes, for a message.
pub(crate) fn some_offerings<'a>(snapshot: &Snapshot, nodes: impl Iterator<Item = &'a PlannedNode>) -> String {
    some_of(nodes.map(|node| snapshot.pools[node.pool].catalog.offering_key(node.offering)))
}

/// Why something is not as it should be, in the form that a condition takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl Report {
    /// The message of the routine reports of a changed condition or a removed finalizer.
    pub const TRANSITION: &str = "object changed state";

    pub fn new(level: Level, message: &'static str) -> Self {
        Self {
            level,
            message,
            subject: None,
            detail: String::new(),
            fields: Vec::new(),
            event: None,
            also_about: None,
            controller: None,
        }
    }

    pub(crate) fn debug(message: &'static str) -> Self {
        Self::new(Level::Debug, message)
    }

    pub(crate) fn info(message: &'static str) -> Self {
        Self::new(Level::Info, message)
    }

    pub(crate) fn error(message: &'static str) -> Self {
        Self::new(Level::Error, message)
    }

    pub(crate) fn about(self, kind: Kind, meta: &Meta) -> Self {
        Self { subject: Some(Subject::of(kind, meta)), ..self }
    }

    pub(crate) fn about_claim(self, claim: &NodeClaim) -> Self {
        self.about(Kind::NodeClaim, &claim.metadata)
    }

    pub(crate) fn about_node(self, node: &Node) -> Self {
        self.about(Kind::Node, &node.metadata)
    }

    pub(crate) fn about_pool(self, pool: &NodePool) -> Self {
        self.about(Kind::NodePool, &pool.metadata)
    }

    pub(crate) fn about_pod(self, pod: &Pod) -> Self {
        Self { subject: Some(Subject { kind: Kind::Pod, key: pod.key.clone(), uid: pod.uid.to_string() }), ..self }
    }

    pub fn detail(self, detail: impl ToString) -> Self {
        Self { detail: detail.to_string(), ..self }
    }

    pub fn field(mut self, name: &'static str, value: impl ToString) -> Self {
        self.fields.push((name, value.to_string()));
        self
    }

    pub(crate) fn event(self, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { event: Some(reason.into()), ..self }
    }
}

impl From<Report> for Effect {
    fn from(report: Report) -> Self {
        Self::Report(Box::new(report))
    }
}
