//! Expands a NodePool into its variants. A pool may leave the value of a custom label open, and a variant is the pool
//! with those values chosen.
//!
//! Every label of a new node is then known from its variant and its offering, which lets `sites` evaluate node rules.

use std::collections::{BTreeMap, BTreeSet};

use fixedbitset::FixedBitSet;
use joiner_api::{Labels, Operator, Requirement, keys};
use joiner_model::{NODE_NAME, NodeRule, Pool};

/// This limit bounds the combinations of open labels that are also topology keys.
const MAX_PER_TERM: usize = 64;

/// Only so many terms each start a combination of their own. The rest can still join one.
const MAX_COMBINATIONS: usize = 32;

/// The name that rules see for a node that does not exist yet. No user's rule can have it.
pub const NEW_NODE: &str = "(new node)";

/// The tests of a pool on each label that it leaves open.
type OpenLabels<'a> = BTreeMap<&'a str, Vec<&'a Requirement>>;

pub struct PoolVariant<'a> {
    pub pool_index: usize,
    pub pool: &'a Pool,
    pub labels: Labels,
}

impl<'a> PoolVariant<'a> {
    /// Lists the variants that the pods' `terms` and `topology_keys` make worth having.
    pub fn expand(pool_index: usize, pool: &'a Pool, terms: &[&[Requirement]], topology_keys: &[&str]) -> Vec<Self> {
        let mut open = OpenLabels::new();
        for test in pool.requirements.iter().filter(|test| !pool.catalog.decides(&test.key)) {
            open.entry(&test.key).or_default().push(test);
        }
        let is_asked_about = |key: &str| {
            open.contains_key(key)
                || topology_keys.contains(&key)
                || terms.iter().copied().flatten().any(|test| test.key == key)
        };
        let options = pool.catalog.options.iter().filter(|(key, _)| is_asked_about(key));
        let on_offer: Vec<Requirement> =
            options.map(|(key, option)| Requirement::new(key, Operator::In, &option.values)).collect();
        for test in &on_offer {
            open.entry(&test.key).or_default().insert(0, test);
        }
        let mut distinct: BTreeSet<Vec<&Requirement>> = BTreeSet::from([Vec::new()]);
        let is_open =
            |test: &&Requirement| open.contains_key(test.key.as_str()) && !pool.labels.contains_key(&test.key);
        distinct.extend(terms.iter().map(|term| term.iter().filter(is_open).collect()));
        distinct.extend(combinations(&distinct, &open));
        let mut found: BTreeSet<Labels> = BTreeSet::new();
        for term in distinct {
            let mut choices = vec![Labels::new()];
            for (key, own) in &open {
                let tests: Vec<&Requirement> =
                    own.iter().chain(term.iter().filter(|test| test.key == *key)).copied().collect();
                let mut values = candidates(&tests);
                values.truncate(if topology_keys.contains(key) { MAX_PER_TERM } else { 1 });
                let with = |labels: &Labels, value: &Option<String>| {
                    labels.clone().into_iter().chain(value.clone().map(|value| (key.to_string(), value))).collect()
                };
                let product = choices.iter().flat_map(|labels| values.iter().map(|value| with(labels, value)));
                choices = product.take(MAX_PER_TERM).collect();
            }
            found.extend(choices);
        }
        let complete = |chosen: Labels| pool.labels.clone().into_iter().chain(chosen).collect();
        found.into_iter().map(|chosen| Self { pool_index, pool, labels: complete(chosen) }).collect()
    }

    /// The value on every node of the variant, for a label that the offering does not decide.
    pub fn label(&self, key: &str) -> Option<&str> {
        match key {
            keys::HOSTNAME | NODE_NAME => Some(NEW_NODE),
            keys::REGISTERED | keys::INITIALIZED => Some("true"),
            _ => self.labels.get(key).map(String::as_str).or(self.pool.catalog.usual(key)),
        }
    }

    pub fn passing(&self, test: &Requirement) -> FixedBitSet {
        let catalog = &self.pool.catalog;
        if catalog.defines(&test.key) {
            catalog.passing(test)
        } else if test.admits(self.label(&test.key)) {
            catalog.all()
        } else {
            FixedBitSet::with_capacity(catalog.offerings.len())
        }
    }

    pub fn matching(&self, rule: &NodeRule) -> FixedBitSet {
        let catalog = &self.pool.catalog;
        let mut found = FixedBitSet::with_capacity(catalog.offerings.len());
        for term in &rule.terms {
            if term.iter().all(|test| catalog.defines(&test.key) || test.admits(self.label(&test.key))) {
                found.union_with(&catalog.meeting(term.iter().filter(|test| catalog.defines(&test.key))));
            }
        }
        found
    }
}

/// Joins each term with as many others as one node could satisfy too, so that their pods can share that node.
fn combinations<'a>(terms: &BTreeSet<Vec<&'a Requirement>>, open: &OpenLabels<'a>) -> Vec<Vec<&'a Requirement>> {
    let can_join = |joined: &[&Requirement], term: &[&Requirement]| {
        term.iter().all(|added| {
            let asked = joined.iter().chain(term).filter(|test| test.key == added.key);
            let tests: Vec<&Requirement> = open[added.key.as_str()].iter().chain(asked).copied().collect();
            !candidates(&tests).is_empty()
        })
    };
    let possible = || terms.iter().filter(|term| !term.is_empty() && can_join(&[], term));
    let mut combinations = Vec::new();
    for first in possible().take(MAX_COMBINATIONS) {
        let mut joined = first.clone();
        for term in possible() {
            if can_join(&joined, term) {
                joined.extend(term);
            }
        }
        combinations.push(joined);
    }
    combinations
}

/// Values that pass all the tests, the most natural first; `None` leaves the label off.
fn candidates(tests: &[&Requirement]) -> Vec<Option<String>> {
    let passes = |value: &Option<String>| {
        value.as_deref().is_none_or(keys::is_label_value) && tests.iter().all(|test| test.admits(value.as_deref()))
    };
    if let Some(listed) = tests.iter().find(|test| test.operator == Operator::In) {
        return listed.values.iter().cloned().map(Some).filter(passes).collect();
    }
    let mentioned = tests.iter().flat_map(|test| &test.values).filter_map(|value| value.parse::<i64>().ok());
    let numbers = mentioned.flat_map(|number| [number, number.saturating_add(1), number.saturating_sub(1)]).chain([0]);
    [None].into_iter().chain(numbers.map(|number| Some(number.to_string()))).find(passes).into_iter().collect()
}
