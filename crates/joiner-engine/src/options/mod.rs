//! The opt-in settings that users write as annotations: on a NodePool, and for the whole cluster on kube-system.

mod pool;

use joiner_api::admission::nearest;
use joiner_api::{Meta, Operator, Quantity, Requirement, keys};
use joiner_model::limits::{CLUSTER_CPU, CLUSTER_NODES, CLUSTER_PRICE, Commitment, microdollars};
use joiner_model::{Kind, Resources};

pub use self::pool::PoolOptions;
use crate::agenda::Task;
use crate::{Engine, Report, names};

const CAPS: [(&str, &str, &str); 3] = [
    (names::MAX_NODES, CLUSTER_NODES, "\"200\""),
    (names::MAX_CPU, CLUSTER_CPU, "\"4000\""),
    (names::MAX_BILL, CLUSTER_PRICE, "\"150.5\""),
];

/// `Ok(None)` if the annotation is missing.
fn read<T>(meta: &Meta, key: &str, example: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
    let complaint = |text: &str| format!("the annotation {key} is {text:?}; write it like {example}");
    meta.annotation(key).map(|text| parse(text.trim()).ok_or_else(|| complaint(text))).transpose()
}

fn amount(text: &str) -> Option<f64> {
    text.parse().ok().filter(|amount| (0.0..1e9).contains(amount))
}

fn share(text: &str) -> Option<f64> {
    Some(amount(text.strip_suffix('%')?).filter(|percent| *percent <= 100.0)? / 100.0)
}

/// In the unit of a cap.
fn quantity(unit: &str, text: &str) -> Option<i64> {
    match unit {
        CLUSTER_NODES => text.parse::<u32>().ok().map(i64::from),
        CLUSTER_CPU => Quantity::parse(text).filter(|cpu| cpu.milli() >= 0).map(|cpu| Resources::amount("cpu", cpu)),
        _ => amount(text).map(microdollars),
    }
}

/// From words such as `family=m6i cpus=64 discount=37%`.
fn commitment(entry: &str) -> Option<Commitment> {
    let (mut covers, mut size, mut discount) = (Vec::new(), None, None);
    for word in entry.split_whitespace() {
        let (name, value) = word.split_once('=')?;
        let test = |key: &str| {
            let is_plain = value.split(',').all(|each| !each.is_empty() && keys::is_label_value(each));
            is_plain.then(|| Requirement::new(key, Operator::In, value.split(',')))
        };
        match name {
            "type" => covers.push(test(keys::INSTANCE_TYPE)?),
            "family" => covers.push(test(keys::FAMILY)?),
            "zone" => covers.push(test(keys::ZONE)?),
            "discount" if discount.is_none() => discount = Some(share(value).filter(|share| *share < 1.0)?),
            "instances" if size.is_none() => size = Some((CLUSTER_NODES, value)),
            "cpus" if size.is_none() => size = Some((CLUSTER_CPU, value)),
            "usd-per-hour" if size.is_none() => size = Some((CLUSTER_PRICE, value)),
            _ => return None,
        }
    }
    let ((unit, text), discount) = size.zip(discount)?;
    // A Savings Plan is bought in discounted dollars, and covers more at list.
    let reach = if unit == CLUSTER_PRICE { 1.0 / (1.0 - discount) } else { 1.0 };
    let quantity = ((quantity(unit, text)? as f64 * reach) as i64).min(Resources::MAX);
    Some(Commitment { covers, unit, quantity, discount })
}

fn commitments(text: &str) -> Option<Vec<Commitment>> {
    text.split([';', '\n']).filter(|entry| !entry.trim().is_empty()).map(commitment).collect()
}

/// The name within a key that is in Joiner's domain, or in a mistyped one such as `joiner.io`.
fn own_name(key: &str) -> Option<&str> {
    let (domain, name) = key.split_once('/')?;
    (domain.split('.').next() == Some("joiner") && domain.matches('.').count() <= 1).then_some(name)
}

/// The annotations in Joiner's domain that are none of `known`, each with the one that was probably meant.
fn strays<'a>(meta: &'a Meta, known: &'a [&'static str]) -> impl Iterator<Item = (String, Option<&'a str>)> {
    let own = meta.annotations.keys().filter_map(|key| Some((key, own_name(key)?)));
    own.filter(|(key, _)| !known.contains(&key.as_str())).map(|(key, name)| {
        let near = nearest(name, known.iter().filter_map(|each| each.strip_prefix(names::DOMAIN)));
        let fix = near.map_or("remove it".into(), |near| format!("did you mean {}{near}?", names::DOMAIN));
        (format!("the annotation {key} means nothing here; {fix}"), near)
    })
}

/// The key of a label or annotation that asks for the pause. One that is mistyped or misplaced counts too.
fn pause_key(meta: &Meta) -> Option<&str> {
    let asks_for_pause = |(key, value): &(&String, &String)| {
        *value != "false" && own_name(key).is_some_and(|name| nearest(name, ["paused"]).is_some())
    };
    meta.labels.iter().chain(&meta.annotations).find(asks_for_pause).map(|(key, _)| key.as_str())
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterOptions {
    /// By the name of the limit.
    pub(crate) caps: Vec<(&'static str, i64)>,
    pub(crate) min_priority: Option<i32>,
    /// Whether voluntary disruption and collection are stopped.
    pub(crate) is_paused: bool,
    pub node_cost: f64,
    pub commitments: Vec<Commitment>,
    pub problems: Vec<String>,
}

impl ClusterOptions {
    /// What cannot be read keeps its value in `last`. A cap that has none there allows no launch.
    pub fn read(meta: &Meta, last: &Self) -> Self {
        fn or_last<T>(found: Result<Option<T>, String>, last: Option<T>, problems: &mut Vec<String>) -> Option<T> {
            found.unwrap_or_else(|problem| {
                problems.push(problem);
                last
            })
        }
        let known = [
            names::MAX_NODES,
            names::MAX_CPU,
            names::MAX_BILL,
            names::MIN_PRIORITY,
            names::NODE_COST,
            names::COMMITMENTS,
        ];
        let (mut problems, meant): (Vec<String>, Vec<Option<&str>>) = strays(meta, &known).unzip();
        let mut caps = Vec::new();
        for (key, limit, example) in CAPS {
            let before = last.caps.iter().find(|(name, _)| *name == limit).map_or(0, |(_, most)| *most);
            let written = or_last(read(meta, key, example, |text| quantity(limit, text)), Some(before), &mut problems);
            let is_misspelled = meant.contains(&key.strip_prefix(names::DOMAIN));
            caps.extend(written.or(is_misspelled.then_some(before)).map(|most| (limit, most)));
        }
        let min_priority = read(meta, names::MIN_PRIORITY, "\"0\"", |text| text.parse().ok());
        let node_cost = read(meta, names::NODE_COST, "\"0.02\"", amount);
        let committed = read(meta, names::COMMITMENTS, "\"family=m6i cpus=64 discount=37%\"", commitments);
        let pause = pause_key(meta);
        if let Some(key) = pause.filter(|key| *key != names::PAUSED || meta.label(key).is_none()) {
            problems.push(format!("{key} is taken to pause disruption; write it as the label {}", names::PAUSED));
        }
        Self {
            caps,
            is_paused: pause.is_some(),
            min_priority: or_last(min_priority, last.min_priority, &mut problems),
            node_cost: or_last(node_cost, Some(last.node_cost), &mut problems).unwrap_or(0.0),
            commitments: or_last(committed, Some(last.commitments.clone()), &mut problems).unwrap_or_default(),
            problems,
        }
    }
}

impl Engine {
    pub(crate) fn read_options(&mut self) {
        let options = ClusterOptions::read(&self.cluster.supporting.system, &self.options);
        if options != self.options {
            self.options = options;
            self.reminded.retain(|(message, _), _| *message != INVALID);
            self.agenda.now(Task::Options);
            self.terms_changed();
        }
    }

    pub(crate) fn report_options(&mut self) {
        if !self.options.problems.is_empty() {
            let detail = format!(
                "{}. Until then its last good value applies; a cap that had none allows no launch",
                self.options.problems.join("; ")
            );
            let report = Report::error(INVALID).about(Kind::Namespace, &self.cluster.supporting.system);
            self.remind(report.event("InvalidSetting").detail(detail));
            self.agenda.at(self.now + crate::agenda::minutes(5), Task::Options);
        }
    }

    pub(crate) fn pool_options(&self, pool: &str) -> PoolOptions {
        self.cluster.pools.get(&pool.into()).map(|pool| PoolOptions::of(pool)).unwrap_or_default()
    }
}

const INVALID: &str = "a cluster setting is invalid";
