//! Pods that can take each other's place are one shape.

use std::cmp::Reverse;
use std::sync::Arc;

use joiner_model::{Key, NodeRule, Pod, PodTerm, Refusal, SchedulingSpec, Snapshot, VolumeProblem};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counters::{Appearance, Check, Counted, Counters, Numbered};
use crate::space::Vector;

pub type ShapeId = usize;

/// When a shape gets its turn at a new node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The scheduler will put them where it likes. They get few, large nodes, with some room to spare.
    Loose,
    /// Few to a node, or tied to other pods: a missed place may mean a node of its own later.
    Anchor,
    Filler,
}

/// The rules of a shape with some of its preferences made binding.
#[derive(Clone)]
pub struct Variant {
    /// An index into the problem's sets of sites.
    pub sites: usize,
    pub checks: Vec<Check>,
}

pub struct Shape<'a> {
    pub sample: &'a Pod,
    /// Oldest first.
    pub pods: Vec<usize>,
    pub need: Vector,
    pub counted_by: Counted,
    /// The spread counters that count it and that it must keep even.
    pub balances: Counted,
    /// From the most demanding to the required rules alone.
    pub variants: Vec<Variant>,
    pub tier: Tier,
    /// Whether some new node could hold it, other pods and limits aside.
    pub launchable: bool,
    /// Whether some pod's affinity may depend on it.
    pub is_sought: bool,
    pub volume_rules: Vec<usize>,
}

impl Shape<'_> {
    pub fn priority(&self) -> i32 {
        self.sample.spec.priority
    }

    pub fn required(&self) -> &Variant {
        self.variant(usize::MAX)
    }

    pub fn variant(&self, level: usize) -> &Variant {
        &self.variants[level.min(self.variants.len() - 1)]
    }
}

/// What one spec asks for, compiled.
pub struct Demands {
    pub rule: usize,
    pub required: Vec<Check>,
    /// Node preferences, heaviest first.
    pub preferred_rules: Vec<usize>,
    /// Pod preferences, in the order in which they are given up.
    pub preferred_pods: Vec<Check>,
    pub preferred_spreads: Vec<Check>,
}

impl Demands {
    pub fn new<'a>(
        spec: &'a SchedulingSpec,
        preferences: bool,
        counters: &mut Counters<'a>,
        rules: &mut Numbered<NodeRule>,
    ) -> Self {
        counters.add_repeller(spec);
        let rule = rules.find(&spec.nodes).unwrap_or_else(|| rules.id(spec.nodes.clone()));
        let required = counters.required_checks(spec);
        let mut demands = Self {
            rule,
            required,
            preferred_rules: Vec::new(),
            preferred_pods: Vec::new(),
            preferred_spreads: Vec::new(),
        };
        if preferences {
            let mut nodes: Vec<_> = spec.preferred_nodes.iter().collect();
            nodes.sort_by_key(|(weight, _)| Reverse(*weight));
            demands.preferred_rules =
                nodes.iter().map(|(_, term)| rules.id(NodeRule { terms: vec![term.clone()] })).collect();
            let joined = spec.affinity.iter().map(|term| (term, true));
            let mut terms: Vec<(&PodTerm, bool)> =
                joined.chain(spec.anti_affinity.iter().map(|term| (term, false))).collect();
            terms.retain(|(term, _)| term.weight.is_some());
            terms.sort_by_key(|(term, joins)| (!joins, term.weight));
            let check = |(term, joins): (&'a PodTerm, bool)| {
                if joins { counters.join([term].into()) } else { counters.avoid(term) }
            };
            demands.preferred_pods = terms.into_iter().map(check).collect();
            demands.preferred_spreads =
                spec.spreads.iter().filter(|each| !each.required).map(|each| counters.spread(spec, each)).collect();
        }
        demands
    }
}

/// Where a pod's volumes and devices can be used, and the volumes' drivers.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Volumes<'a> {
    pub rules: Vec<usize>,
    pub drivers: Vec<&'a str>,
}

/// Pods with the same spec, volumes and appearance.
pub struct Group<'a> {
    pub pods: Vec<usize>,
    pub demands: usize,
    pub volumes: Volumes<'a>,
    pub appearance: Appearance,
}

pub struct Grouping<'a> {
    pub groups: Vec<Group<'a>>,
    pub demands: Vec<Demands>,
    /// Pods that no node could help.
    pub refused: Vec<(usize, Refusal)>,
}

/// Groups the pending pods, and registers all of their counters and node rules.
pub fn group<'a>(
    snapshot: &'a Snapshot,
    preferences: bool,
    counters: &mut Counters<'a>,
    rules: &mut Numbered<NodeRule>,
) -> Grouping<'a> {
    let mut found = Grouping { groups: Vec::new(), demands: Vec::new(), refused: Vec::new() };
    let mut order: Vec<usize> = (0..snapshot.pods.len()).collect();
    order.sort_by_key(|index| (Reverse(snapshot.pods[*index].spec.priority), snapshot.pods[*index].created));
    let residents = snapshot.hosts.iter().flat_map(|host| &host.pods).chain(&snapshot.daemons);
    let mut taken: FxHashSet<Key> = FxHashSet::default();
    for pod in residents {
        counters.add_repeller(&pod.spec);
        taken.extend(snapshot.storage.needs(pod).flatten().filter(|needs| needs.single_pod).map(|needs| needs.claim));
    }
    let mut specs: FxHashMap<*const SchedulingSpec, usize> = FxHashMap::default();
    let mut accepted = Vec::new();
    let mut pins = crate::devices::pins(snapshot, &order);
    for index in order {
        let pod = &snapshot.pods[index];
        let needs = pins.remove(&index).unwrap_or(Ok(Vec::new())).and_then(|pinned| {
            let mut found = volumes(snapshot, pod, rules, &mut taken)
                .map_err(|(claim, problem)| Refusal::Volume(claim, problem))?;
            found.rules.extend(pinned.into_iter().map(|rule| rules.id(rule)));
            Ok(found)
        });
        match needs {
            Err(refusal) => found.refused.push((index, refusal)),
            Ok(volumes) => {
                let demands = *specs.entry(Arc::as_ptr(&pod.spec)).or_insert_with(|| {
                    found.demands.push(Demands::new(&pod.spec, preferences, counters, rules));
                    found.demands.len() - 1
                });
                accepted.push((index, demands, volumes));
            }
        }
    }
    let mut appearances = Numbered::default();
    let mut seen = FxHashMap::default();
    let mut groups = FxHashMap::default();
    for (index, demands, volumes) in accepted {
        let pod = &snapshot.pods[index];
        let looks = *seen
            .entry((demands, Arc::as_ptr(&pod.labels)))
            .or_insert_with(|| appearances.id(counters.appearance(snapshot, pod)));
        let group = *groups.entry((demands, looks, volumes)).or_insert_with_key(|(_, _, volumes)| {
            let appearance = appearances.values[looks].clone();
            found.groups.push(Group { pods: Vec::new(), demands, volumes: volumes.clone(), appearance });
            found.groups.len() - 1
        });
        found.groups[group].pods.push(index);
    }
    found
}

fn volumes<'a>(
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    rules: &mut Numbered<NodeRule>,
    taken: &mut FxHashSet<Key>,
) -> Result<Volumes<'a>, (Key, VolumeProblem)> {
    let mut found = Volumes::default();
    for needs in snapshot.storage.needs(pod) {
        let needs = needs?;
        if needs.single_pod && !taken.insert(needs.claim.clone()) {
            return Err((needs.claim, VolumeProblem::InUse));
        }
        found.rules.extend(needs.nodes.map(|rule| rules.id(rule.clone())));
        found.drivers.extend(needs.driver);
    }
    Ok(found)
}
