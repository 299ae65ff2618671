//! Groups pods that can take each other's place, so that the search handles counts and not single pods.
//!
//! Grouping also registers the pods' rules with `counters`. `problem` then turns each [`Group`] into a [`Shape`], once
//! the sites are known.

use std::cmp::Reverse;
use std::sync::Arc;

use joiner_api::{Requirement, Time, keys};
use joiner_model::{NodeRule, Pod, PodTerm, Refusal, SchedulingSpec, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counters::{Appearance, Check, Counted, Counters, Interner};
use crate::devices::{DeviceNeeds, DevicePlan, NewNodeNeeds, plan_devices};
use crate::new_devices::NewDevices;
use crate::space::Vector;
use crate::volumes::{VolumeCompiler, Volumes};

pub type ShapeId = usize;

/// When a shape gets its turn at a new node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// Nomination cannot steer these pods, so they get few, large nodes with some room to spare.
    Unsteerable,
    /// These pods are few to a node or tied to other pods, so one that misses its place may need a node of its own.
    Anchor,
    /// These pods fit into any gap, so they go last.
    Filler,
}

/// The rules of a shape at one level of relaxation. The preferences that are not yet given up count as required.
#[derive(Clone)]
pub struct Relaxation {
    /// An index into the problem's sets of sites.
    pub sites: usize,
    pub checks: Vec<Check>,
}

/// A volume that several pods use.
#[derive(Clone, Copy)]
pub struct SharedVolume {
    pub id: usize,
    /// The dimension that counts its driver's attachments.
    pub dimension: usize,
}

/// Pods that can take each other's place.
#[derive(Clone)]
pub struct Shape<'a> {
    pub sample: &'a Pod,
    /// Indices into the snapshot's pods, oldest first.
    pub pods: Vec<usize>,
    /// The requests of one pod.
    pub need: Vector,
    pub counted_by: Counted,
    /// The counters of the shape's own spreads that also count its pods.
    pub own_spreads: Counted,
    /// The relaxations run from the most demanding to the required rules alone.
    pub relaxations: Vec<Relaxation>,
    pub tier: Tier,
    /// Whether packing gives a planned node only one of the pods, so that all of them can be nominated. This is no rule of
    /// theirs, so it does not hold at `REQUIRED_ONLY`.
    pub is_kept_apart: bool,
    /// Whether some new node could hold one of the pods, other pods and limits aside.
    pub launchable: bool,
    /// Whether some pod's affinity may depend on these pods.
    pub is_affinity_target: bool,
    /// Whether every node that could be launched for the pods has accelerators.
    pub needs_accelerator: bool,
    /// What the pods ask of a node's operating system, beyond their selectors.
    pub os: Option<Requirement>,
    pub volume_rules: Vec<usize>,
    /// The attachments of these are not part of `need`.
    pub shared_volumes: Vec<SharedVolume>,
}

impl Shape<'_> {
    pub fn priority(&self) -> i32 {
        self.sample.spec.priority
    }

    pub fn required(&self) -> &Relaxation {
        self.relaxation(usize::MAX)
    }

    pub fn relaxation(&self, level: usize) -> &Relaxation {
        &self.relaxations[level.min(self.relaxations.len() - 1)]
    }
}

/// The compiled rules and preferences of one pod spec. Node rules are given by their interned IDs.
pub struct Constraints {
    pub rule: usize,
    /// Parts of the rule that are tried before the whole, in this order.
    pub first_choices: Vec<usize>,
    pub required: Vec<Check>,
    /// Node preferences, heaviest first.
    pub preferred_rules: Vec<usize>,
    /// Pod preferences, in the order in which they are given up.
    pub preferred_pods: Vec<Check>,
    pub preferred_spreads: Vec<Check>,
}

impl Constraints {
    pub fn new<'a>(
        spec: &'a SchedulingSpec,
        preferences: bool,
        counters: &mut Counters<'a>,
        rules: &mut Interner<NodeRule>,
    ) -> Self {
        counters.add_anti_affinity(spec);
        let rule = rules.find(&spec.nodes).unwrap_or_else(|| rules.id(spec.nodes.clone()));
        let required = counters.required_checks(spec);
        let mut constraints = Self {
            rule,
            first_choices: Vec::new(),
            required,
            preferred_rules: Vec::new(),
            preferred_pods: Vec::new(),
            preferred_spreads: Vec::new(),
        };
        if preferences {
            let mut nodes: Vec<_> = spec.preferred_nodes.iter().collect();
            nodes.sort_by_key(|(weight, _)| Reverse(*weight));
            constraints.preferred_rules =
                nodes.iter().map(|(_, term)| rules.id(NodeRule { terms: vec![term.clone()] })).collect();
            let affinity_terms = spec.affinity.iter().map(|term| (term, true));
            let mut terms: Vec<(&PodTerm, bool)> =
                affinity_terms.chain(spec.anti_affinity.iter().map(|term| (term, false))).collect();
            terms.retain(|(term, _)| term.weight.is_some());
            terms.sort_by_key(|(term, is_affinity)| (!is_affinity, term.weight));
            let check = |(term, is_affinity): (&'a PodTerm, bool)| {
                if is_affinity { counters.affinity([term].into()) } else { counters.avoid(term) }
            };
            constraints.preferred_pods = terms.into_iter().map(check).collect();
            constraints.preferred_spreads =
                spec.spreads.iter().filter(|each| !each.required).map(|each| counters.spread(spec, each)).collect();
        }
        constraints
    }
}

/// The system that a pod must stay with: the one that it names, or Windows if it runs there now.
fn os_of(pod: &Pod, windows_hosts: &FxHashSet<&str>) -> Option<Requirement> {
    let runs_on_windows = pod.node.as_deref().is_some_and(|node| windows_hosts.contains(node));
    pod.spec.os_requirement().or_else(|| runs_on_windows.then(|| Requirement::equals(keys::OS, keys::WINDOWS)))
}

/// Pods with the same spec, volumes and appearance.
pub struct Group<'a> {
    pub pods: Vec<usize>,
    pub constraints: usize,
    /// The rules of the pods' devices are among those of their volumes.
    pub volumes: Volumes<'a>,
    pub new_node_needs: Option<NewNodeNeeds>,
    pub os: Option<Requirement>,
    pub appearance: Appearance,
}

pub struct Grouping<'a> {
    pub groups: Vec<Group<'a>>,
    pub constraints: Vec<Constraints>,
    /// Pods that no node could help.
    pub refused: Vec<(usize, Refusal)>,
    pub new_devices: NewDevices<'a>,
}

/// Groups the pending pods, and registers all of their counters and node rules.
pub fn group<'a>(
    snapshot: &'a Snapshot,
    preferences: bool,
    counters: &mut Counters<'a>,
    volumes: &mut VolumeCompiler<'a>,
    rules: &mut Interner<NodeRule>,
) -> Grouping<'a> {
    let mut order: Vec<usize> = (0..snapshot.pods.len()).collect();
    order.sort_by_cached_key(|index| place_in_queue(&snapshot.pods[*index]));
    let DevicePlan { needs: mut device_needs, new_devices } = plan_devices(snapshot, &order);
    let mut found = Grouping { groups: Vec::new(), constraints: Vec::new(), refused: Vec::new(), new_devices };
    let residents = snapshot.hosts.iter().flat_map(|host| &host.pods).chain(&snapshot.daemons);
    for pod in residents {
        counters.add_anti_affinity(&pod.spec);
    }
    let windows_hosts: FxHashSet<&str> =
        snapshot.hosts.iter().filter(|host| host.is_windows()).map(|host| host.name.as_str()).collect();
    let mut specs: FxHashMap<*const SchedulingSpec, usize> = FxHashMap::default();
    let mut accepted = Vec::new();
    for index in order {
        let pod = &snapshot.pods[index];
        let needs = device_needs.remove(&index).unwrap_or(Ok(DeviceNeeds::default())).and_then(|from_devices| {
            let mut found = volumes.compile(pod, rules).map_err(|(claim, problem)| Refusal::Volume(claim, problem))?;
            found.rules.extend(from_devices.rules.into_iter().map(|rule| rules.id(rule)));
            Ok((found, from_devices.on_new_node))
        });
        match needs {
            Err(refusal) => found.refused.push((index, refusal)),
            Ok((volumes, new_node_needs)) => {
                let constraints = *specs.entry(Arc::as_ptr(&pod.spec)).or_insert_with(|| {
                    let mut constraints = Constraints::new(&pod.spec, preferences, counters, rules);
                    if !snapshot.choice.has_equal_terms {
                        let parts = pod.spec.nodes.by_capacity_type();
                        constraints.first_choices = parts.into_iter().map(|part| rules.id(part)).collect();
                    }
                    found.constraints.push(constraints);
                    found.constraints.len() - 1
                });
                accepted.push((index, constraints, volumes, new_node_needs));
            }
        }
    }
    let mut appearances = Interner::default();
    let mut seen = FxHashMap::default();
    let mut groups = FxHashMap::default();
    for (index, constraints, volumes, new_node_needs) in accepted {
        let pod = &snapshot.pods[index];
        let appearance_id = *seen
            .entry((constraints, Arc::as_ptr(&pod.labels)))
            .or_insert_with(|| appearances.id(counters.appearance(snapshot, pod)));
        let key = (constraints, appearance_id, volumes, new_node_needs, os_of(pod, &windows_hosts));
        let group = *groups.entry(key).or_insert_with_key(|(_, _, volumes, new_node_needs, os)| {
            if let Some(test) = os {
                rules.id(NodeRule::of(test));
            }
            let appearance = appearances.values[appearance_id].clone();
            let (volumes, new_node_needs, os) = (volumes.clone(), new_node_needs.clone(), os.clone());
            found.groups.push(Group { pods: Vec::new(), constraints, volumes, new_node_needs, os, appearance });
            found.groups.len() - 1
        });
        found.groups[group].pods.push(index);
    }
    found
}

/// Sorts pods as kube-scheduler is likely to try them. A pending pod was last written when its first attempt failed, so
/// the resource version tells apart the pods that were created in one second.
fn place_in_queue(pod: &Pod) -> (Reverse<i32>, Time, u64) {
    (Reverse(pod.spec.priority), pod.created, pod.resource_version.parse().unwrap_or(0))
}
