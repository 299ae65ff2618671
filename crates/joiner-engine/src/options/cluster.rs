//! Reads the `joiner.dev/` settings on the namespace kube-system, which no other module parses. `state::supply` keeps
//! the result.

use joiner_api::admission::nearest;
use joiner_api::{Meta, Operator, ProviderInfo, Quantity, Requirement, keys};
use joiner_model::limits::{CLUSTER_CPU, CLUSTER_NODES, CLUSTER_PRICE, Commitment, microdollars};
use joiner_model::{NodeChoice, Resources};

use crate::names;
use crate::options::{amount, own_name, read, share, unknown_annotations};

/// Each cap's annotation, its name among the limits, and an example of a value.
const CAPS: [(&str, &str, &str); 3] = [
    (names::MAX_NODES, CLUSTER_NODES, "\"200\""),
    (names::MAX_CPU, CLUSTER_CPU, "\"4000\""),
    (names::MAX_BILL, CLUSTER_PRICE, "\"150.5\""),
];

const ANNOTATIONS: [&str; 10] = [
    names::MAX_NODES,
    names::MAX_CPU,
    names::MAX_BILL,
    names::MIN_PRIORITY,
    names::NODE_COST,
    names::COMMITMENTS,
    names::EQUAL_TERMS,
    names::SPARE_ACCELERATORS,
    names::PACK_REPLICAS,
    names::IGNORE_ARRIVALS,
];

/// Parses an amount in the unit of a cap.
fn quantity(unit: &str, text: &str) -> Option<i64> {
    match unit {
        CLUSTER_NODES => text.parse::<u32>().ok().map(i64::from),
        CLUSTER_CPU => Quantity::parse(text).filter(|cpu| cpu.milli() >= 0).map(|cpu| Resources::amount("cpu", cpu)),
        _ => amount(text).map(microdollars),
    }
}

/// Parses words such as `family=m6i cpus=64 discount=37%`.
fn commitment(entry: &str, provider: &ProviderInfo) -> Option<Commitment> {
    let (mut covers, mut size, mut discount) = (Vec::new(), None, None);
    for word in entry.split_whitespace() {
        let (name, value) = word.split_once('=')?;
        let test = |key: &str| {
            let is_plain = value.split(',').all(|each| !each.is_empty() && keys::is_label_value(each));
            is_plain.then(|| Requirement::new(key, Operator::In, value.split(',')))
        };
        match name {
            "type" => covers.push(test(keys::INSTANCE_TYPE)?),
            "family" => covers.push(test(provider.labels.family?)?),
            "zone" => covers.push(test(keys::ZONE)?),
            "discount" if discount.is_none() => discount = Some(share(value).filter(|share| *share < 1.0)?),
            "instances" if size.is_none() => size = Some((CLUSTER_NODES, value)),
            "cpus" if size.is_none() => size = Some((CLUSTER_CPU, value)),
            "usd-per-hour" if size.is_none() => size = Some((CLUSTER_PRICE, value)),
            _ => return None,
        }
    }
    let ((unit, text), discount) = size.zip(discount)?;
    // A commitment in dollars is bought at the discounted price, so it covers more at the list price.
    let reach = if unit == CLUSTER_PRICE { 1.0 / (1.0 - discount) } else { 1.0 };
    let quantity = ((quantity(unit, text)? as f64 * reach) as i64).min(Resources::MAX);
    Some(Commitment { covers, unit, quantity, discount })
}

fn commitments(text: &str, provider: &ProviderInfo) -> Option<Vec<Commitment>> {
    text.split([';', '\n']).filter(|entry| !entry.trim().is_empty()).map(|entry| commitment(entry, provider)).collect()
}

/// The key of a label or annotation that asks for the pause. One that is mistyped or misplaced counts too.
fn pause_key(meta: &Meta) -> Option<&str> {
    let asks_for_pause = |(key, value): &(&String, &String)| {
        *value != "false" && own_name(key).is_some_and(|name| nearest(name, ["paused"]).is_some())
    };
    meta.labels.iter().chain(&meta.annotations).find(asks_for_pause).map(|(key, _)| key.as_str())
}

/// A limit on all of Joiner's nodes together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cap {
    pub name: &'static str,
    pub max: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterOptions {
    pub(crate) caps: Vec<Cap>,
    pub(crate) min_priority: Option<i32>,
    pub(crate) choice: NodeChoice,
    /// Whether nodes are chosen for the pods that exist alone, whatever keeps arriving.
    pub(crate) ignores_arrivals: bool,
    /// Whether voluntary disruption and garbage collection are stopped.
    pub(crate) is_paused: bool,
    /// What each node costs an hour beside its instance.
    pub node_cost: f64,
    pub commitments: Vec<Commitment>,
    pub problems: Vec<String>,
}

/// A value that cannot be read is noted among the problems, and its `last` value stands.
fn or_last<T>(found: Result<Option<T>, String>, last: Option<T>, problems: &mut Vec<String>) -> Option<T> {
    found.unwrap_or_else(|problem| {
        problems.push(problem);
        last
    })
}

impl ClusterOptions {
    /// A setting that is invalid keeps its value in `last`. A cap that has none there allows no launch.
    pub fn read(meta: &Meta, last: &Self, provider: &ProviderInfo) -> Self {
        let unknown = unknown_annotations(meta, &ANNOTATIONS);
        let mut problems: Vec<String> = unknown.iter().map(|each| each.message.clone()).collect();
        let mut caps = Vec::new();
        for (key, name, example) in CAPS {
            let before = last.caps.iter().find(|cap| cap.name == name).map_or(0, |cap| cap.max);
            let written = or_last(read(meta, key, example, |text| quantity(name, text)), Some(before), &mut problems);
            let is_misspelled = unknown.iter().any(|each| each.meant == key.strip_prefix(names::DOMAIN));
            if let Some(max) = written.or(is_misspelled.then_some(before)) {
                caps.push(Cap { name, max });
            }
        }
        let min_priority = read(meta, names::MIN_PRIORITY, "\"0\"", |text| text.parse().ok());
        let node_cost = read(meta, names::NODE_COST, "\"0.02\"", amount);
        let committed =
            read(meta, names::COMMITMENTS, "\"family=m6i cpus=64 discount=37%\"", |text| commitments(text, provider));
        let mut switch = |key: &str, last: bool| {
            or_last(read(meta, key, "\"true\"", |text| text.parse().ok()), Some(last), &mut problems).unwrap_or(false)
        };
        let choice = NodeChoice {
            has_equal_terms: switch(names::EQUAL_TERMS, last.choice.has_equal_terms),
            allows_spare_accelerators: switch(names::SPARE_ACCELERATORS, last.choice.allows_spare_accelerators),
            packs_replicas: switch(names::PACK_REPLICAS, last.choice.packs_replicas),
        };
        let ignores_arrivals = switch(names::IGNORE_ARRIVALS, last.ignores_arrivals);
        let pause = pause_key(meta);
        if let Some(key) = pause.filter(|key| *key != names::PAUSED || meta.label(key).is_none()) {
            problems.push(format!("{key} is taken to pause disruption; write it as the label {}", names::PAUSED));
        }
        Self {
            caps,
            choice,
            ignores_arrivals,
            is_paused: pause.is_some(),
            min_priority: or_last(min_priority, last.min_priority, &mut problems),
            node_cost: or_last(node_cost, Some(last.node_cost), &mut problems).unwrap_or(0.0),
            commitments: or_last(committed, Some(last.commitments.clone()), &mut problems).unwrap_or_default(),
            problems,
        }
    }
}
