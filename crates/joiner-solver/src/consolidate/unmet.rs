//! Frees pods of the preferences that are not met where they run, since a move cannot cost them those.
//!
//! Pods of one shape may differ in that, so a shape is split by what its pods lack. The pods of an outdated node keep
//! all their preferences, because their move is made at any price.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;

use super::ConsolidationInput;
use crate::counters::{Check, CounterId};
use crate::layout::{BinId, Item, Layout};
use crate::problem::Problem;
use crate::shapes::{Shape, ShapeId};
use crate::tally::{BinAt, Domains};

/// What a pod does without on its present node.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Unmet {
    /// For each level, the first set of sites from that level on which has the pod's node.
    sites: Vec<usize>,
    /// The first counter of each preferred check that fails there.
    checks: Vec<CounterId>,
}

struct Findings {
    /// The pods that lack something, by their index in the snapshot.
    by_pod: BTreeMap<usize, Unmet>,
    /// For each failing anti-affinity, the sites that have one pod in their domain. That pod has its preference.
    lone_sites: BTreeMap<CounterId, FixedBitSet>,
}

pub fn give_up_unmet_preferences(problem: &mut Problem, input: &ConsolidationInput) {
    if problem.shapes.iter().all(|shape| shape.relaxations.len() == 1) {
        return;
    }
    let findings = examine(problem, input);
    for mut shape in std::mem::take(&mut problem.shapes) {
        let mut lacking: BTreeMap<&Unmet, Vec<usize>> = BTreeMap::new();
        for pod in shape.pods.extract_if(.., |pod| findings.by_pod.contains_key(pod)) {
            lacking.entry(&findings.by_pod[&pod]).or_default().push(pod);
        }
        if !shape.pods.is_empty() {
            problem.shapes.push(shape.clone());
        }
        for (unmet, pods) in lacking {
            let mut freed = Shape { pods, ..shape.clone() };
            give_up(&mut freed, unmet, &findings, &mut problem.site_sets);
            problem.shapes.push(freed);
        }
    }
}

fn examine(problem: &Problem, input: &ConsolidationInput) -> Findings {
    let mut layout = Layout::new(problem);
    let mut shape_of: BTreeMap<usize, ShapeId> = BTreeMap::new();
    for (id, shape) in problem.shapes.iter().enumerate() {
        shape_of.extend(shape.pods.iter().map(|pod| (*pod, id)));
    }
    let mut movable: Vec<(usize, ShapeId, BinId)> = Vec::new();
    for candidate in &input.candidates {
        for (&pod, &shape) in candidate.pods.iter().filter_map(|pod| shape_of.get_key_value(pod)) {
            layout.place(candidate.host, Item { shape, level: 0, count: 1 });
            if !candidate.is_outdated && problem.shapes[shape].relaxations.len() > 1 {
                movable.push((pod, shape, candidate.host));
            }
        }
    }
    layout.forget_waiting();
    // A spread over one zone is not met if there could be nodes in others.
    let all: Vec<ShapeId> = (0..problem.shapes.len()).collect();
    layout.find_launchable_domains(&all, Domains::Launchable);

    let mut findings = Findings { by_pod: BTreeMap::new(), lone_sites: BTreeMap::new() };
    for (pod, id, host) in movable {
        let shape = &problem.shapes[id];
        let failing = failing_checks(&mut layout, shape, host);
        for check in &failing {
            if let Check::Avoid(counter) = **check {
                findings.lone_sites.entry(counter).or_insert_with(|| lone_sites(&layout, counter));
            }
        }
        let sites = sites_with_host(problem, shape, host);
        if !failing.is_empty() || sites[0] != shape.relaxations[0].sites {
            let checks = failing.iter().map(|check| check.counters()[0]).collect();
            findings.by_pod.insert(pod, Unmet { sites, checks });
        }
    }
    findings
}

/// The preferred checks that the pod would fail if it came to its host now.
fn failing_checks<'s>(layout: &mut Layout, shape: &'s Shape, host: BinId) -> Vec<&'s Check> {
    let at = layout.bin_at(host);
    let preferred = &shape.relaxations[0].checks[shape.required().checks.len()..];
    layout.tally.add_pods(shape, at, -1);
    let failing = preferred.iter().filter(|check| !layout.tally.passes(check, shape, at)).collect();
    layout.tally.add_pods(shape, at, 1);
    failing
}

fn sites_with_host(problem: &Problem, shape: &Shape, host: BinId) -> Vec<usize> {
    let levels = &shape.relaxations;
    let from = |level: usize| levels[level..].iter().find(|later| problem.admits(later, host));
    (0..levels.len()).map(|level| from(level).unwrap_or(&levels[level]).sites).collect()
}

fn lone_sites(layout: &Layout, counter: CounterId) -> FixedBitSet {
    let sites = 0..layout.problem.sites.len();
    sites.filter(|site| layout.tally.pods_near(counter, BinAt { bin: *site, site: *site }) == 1).collect()
}

fn give_up(shape: &mut Shape, unmet: &Unmet, findings: &Findings, site_sets: &mut Vec<FixedBitSet>) {
    let required = shape.required().checks.len();
    for (relaxation, sites) in shape.relaxations.iter_mut().zip(&unmet.sites) {
        let mut allowed = site_sets[*sites].clone();
        for check in relaxation.checks.extract_if(required.., |check| unmet.checks.contains(&check.counters()[0])) {
            if let Some(lone) = findings.lone_sites.get(&check.counters()[0]) {
                allowed.difference_with(lone);
            }
        }
        relaxation.sites = site_sets.iter().position(|known| *known == allowed).unwrap_or_else(|| {
            site_sets.push(allowed);
            site_sets.len() - 1
        });
    }
    let is_still_checked =
        |counter: &CounterId| shape.relaxations[0].checks.iter().any(|check| check.counters().contains(counter));
    shape.own_spreads = shape.own_spreads.iter().copied().filter(is_still_checked).collect();
}
