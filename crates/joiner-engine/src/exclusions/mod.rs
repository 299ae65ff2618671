//! Launch failures, remembered at the scope where they apply. Each pool learns for itself, because a policy or a
//! mistake that stops one may spare another.

mod denials;
mod replies;
mod suspicion;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use joiner_api::nodeclass::SubnetStatus;
use joiner_api::{Labels, Time};
use joiner_model::{CapacityType, Catalog, Key, Kind, OfferingId, OfferingKey};

pub use self::denials::Denials;
pub use self::replies::LaunchOutcome;
use self::suspicion::Suspicion;
use crate::agenda::{Task, backoff, minutes, seconds};
use crate::report::some_of;
use crate::{Engine, Report};

/// How long an exclusion lasts. The time doubles with each repeat.
#[derive(Clone, Copy)]
struct Span {
    first: Duration,
    max: Duration,
}

const CAPACITY: Span = Span { first: minutes(3), max: minutes(15) };
const UNEXPLAINED: Span = Span { first: seconds(10), max: minutes(5) };
const BLANKET_DENIAL: Span = Span { first: seconds(15), max: minutes(15) };

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Pool,
    /// The offerings that have all of these labels.
    Labelled(Labels),
    CapacityType(CapacityType),
    /// Quotas count processors, so a smaller machine may still launch.
    Quota {
        capacity_type: CapacityType,
        group: &'static str,
        from_cpu: i64,
    },
    Subnet(String),
    Zone(String),
    Offering(OfferingKey),
}

struct Exclusion {
    until: Time,
    is_active: bool,
    strikes: u32,
    reason: &'static str,
    message: String,
}

#[derive(Default)]
pub struct Exclusions {
    scopes: BTreeMap<Scope, Exclusion>,
    pub denials: BTreeMap<CapacityType, Denials>,
    pub last_denial: String,
    suspicion: Suspicion,
    /// By zone: the replies in which it refused an offering, since it last launched one.
    zone_refusals: BTreeMap<String, u32>,
    /// By zone: the replies that blamed it for any cause, since it last launched.
    zone_failures: BTreeMap<String, u32>,
    /// The replies that found only sold-out offerings, since the last launch.
    sold_out_replies: u32,
    /// A launch to repeat as a dry run for other types.
    pub probe_basis: Option<crate::cloud::LaunchSpec>,
    pub is_probing: bool,
    pub next_probe: Time,
    pub rechecks: denials::Rechecks,
}

/// EC2's vCPU quotas, by the start of a type's name. All other families share the standard quota.
fn quota_group(instance_type: &str) -> &'static str {
    let groups = [
        ("dl", "DL"),
        ("f", "F"),
        ("g", "G and VT"),
        ("vt", "G and VT"),
        ("hpc", "HPC"),
        ("inf", "Inf"),
        ("p", "P"),
        ("trn", "Trn"),
        ("u", "high-memory"),
        ("x", "X"),
    ];
    groups.into_iter().find(|(prefix, _)| instance_type.starts_with(prefix)).map_or("standard", |(_, group)| group)
}

impl Exclusions {
    fn add(&mut self, now: Time, scope: Scope, span: Span, reason: &'static str, message: &str) {
        let fresh = || Exclusion { until: now, is_active: false, strikes: 0, reason, message: String::new() };
        let exclusion = self.scopes.entry(scope).or_insert_with(fresh);
        // Launches that were in flight together fail together, and count once.
        if !exclusion.is_active {
            exclusion.strikes += 1;
            *exclusion = Exclusion {
                until: now + backoff(exclusion.strikes, span.first, span.max),
                is_active: true,
                strikes: exclusion.strikes,
                reason,
                message: message.into(),
            };
        }
    }

    pub fn rest_pool(&mut self, now: Time, reason: &'static str, message: &str) {
        self.add(now, Scope::Pool, UNEXPLAINED, reason, message);
    }

    /// For a few minutes, and in any case `until` then.
    pub fn avoid_interrupted(&mut self, now: Time, machine: OfferingKey, until: Time) {
        let scope = Scope::Offering(machine);
        self.add(now, scope.clone(), CAPACITY, "Interrupted", "EC2 is taking such instances back");
        self.scopes.entry(scope).and_modify(|exclusion| exclusion.until = exclusion.until.max(until));
    }

    fn is_active(&self, scope: &Scope) -> bool {
        self.scopes.get(scope).is_some_and(|exclusion| exclusion.is_active)
    }

    fn active(&self) -> impl Iterator<Item = (&Scope, &Exclusion)> {
        self.scopes.iter().filter(|(_, exclusion)| exclusion.is_active)
    }

    pub fn full_subnets(&self) -> Vec<String> {
        self.active()
            .filter_map(|(scope, _)| if let Scope::Subnet(id) = scope { Some(id.clone()) } else { None })
            .collect()
    }

    pub fn apply(&self, catalog: &Catalog, subnets: &[SubnetStatus], available: &mut FixedBitSet) {
        let full = self.full_subnets();
        let is_full = |zone: &str| {
            !full.is_empty() && subnets.iter().all(|subnet| subnet.zone != zone || full.contains(&subnet.id))
        };
        let mut wide: Vec<&Scope> = Vec::new();
        for (scope, _) in self.active() {
            match scope {
                Scope::Offering(machine) => {
                    if let Some(id) = catalog.find(machine) {
                        available.remove(id);
                    }
                }
                _ => wide.push(scope),
            }
        }
        if wide.is_empty() && self.denials.is_empty() {
            return;
        }
        for id in available.clone().ones() {
            let (offering, machine) = (&catalog.offerings[id], catalog.instance_type(id));
            let covers = |scope: &&Scope| match scope {
                Scope::Pool => true,
                Scope::Labelled(labels) => has_labels(catalog, id, labels),
                Scope::CapacityType(capacity_type) => *capacity_type == offering.capacity_type,
                Scope::Quota { capacity_type, group, from_cpu } => {
                    *capacity_type == offering.capacity_type
                        && machine.capacity.cpu >= *from_cpu
                        && quota_group(&machine.name) == *group
                }
                Scope::Subnet(_) => is_full(&catalog.zones[offering.zone].name),
                Scope::Zone(zone) => *zone == catalog.zones[offering.zone].name,
                Scope::Offering(_) => false,
            };
            if wide.iter().any(covers)
                || self.denials.get(&offering.capacity_type).is_some_and(|denials| denials.bars(&machine.name))
            {
                available.remove(id);
            }
        }
    }

    /// Returns whether anything became usable again.
    fn expire(&mut self, now: Time) -> bool {
        let before = self.entries().len();
        for exclusion in self.scopes.values_mut() {
            exclusion.is_active &= exclusion.until > now;
        }
        // An exclusion that has ended is kept for a while, so that a repeat doubles it.
        self.scopes.retain(|_, exclusion| exclusion.until + minutes(30) > now);
        if self.scopes.is_empty() {
            self.zone_refusals.clear();
            self.zone_failures.clear();
            self.sold_out_replies = 0;
        }
        for denials in self.denials.values_mut() {
            denials.expire(now);
        }
        self.denials.retain(|_, denials| denials.careful_until.is_some());
        self.entries().len() < before
    }

    /// What is avoided: its name, the reason, and until when.
    pub fn entries(&self) -> Vec<(String, &'static str, Time)> {
        let denied = self.denials.iter().flat_map(|(capacity_type, denials)| {
            let until = denials.next_expiry().unwrap_or_default();
            denials
                .names()
                .into_iter()
                .map(move |name| (format!("{} {name}", capacity_type.label()), "Unauthorized", until))
        });
        self.active()
            .map(|(scope, exclusion)| (scope.to_string(), exclusion.reason, exclusion.until))
            .chain(denied)
            .collect()
    }

    /// A reason and a message for the pool's condition.
    pub fn summary(&self) -> Option<(&'static str, String)> {
        let entries = self.entries();
        let reason = entries.first()?.1;
        let cause = self.active().next().map_or(&self.last_denial, |(_, exclusion)| &exclusion.message);
        let list = some_of(entries.iter().map(|(name, reason, until)| format!("{name} ({reason}, until {until})")));
        Some((reason, format!("avoiding {list}: {cause}")))
    }
}

fn has_labels(catalog: &Catalog, id: OfferingId, labels: &Labels) -> bool {
    labels.iter().all(|(key, value)| catalog.label(id, key) == Some(value))
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool => f.write_str("the whole pool"),
            Self::Labelled(labels) if labels.is_empty() => Self::Pool.fmt(f),
            Self::Labelled(labels) => write!(f, "all {}", labels.values().cloned().collect::<Vec<_>>().join(" ")),
            Self::CapacityType(capacity_type) => write!(f, "all {}", capacity_type.label()),
            Self::Quota { capacity_type, group, from_cpu } => {
                write!(f, "{} {group} types of {} or more vCPUs", capacity_type.label(), from_cpu / 1000)
            }
            Self::Subnet(name) | Self::Zone(name) => f.write_str(name),
            Self::Offering(machine) => machine.fmt(f),
        }
    }
}

impl Engine {
    pub(crate) fn exclusions_changed(&mut self, pool: &str) {
        self.agenda.now(Task::Exclusions);
        self.agenda.now(Task::Launch);
        self.recount(pool);
    }

    pub(crate) fn tend_exclusions(&mut self) {
        for key in self.pools.keys().cloned().collect::<Vec<Key>>() {
            let (now, exclusions) = (self.now, &mut self.pool_state(key.name()).exclusions);
            let has_eased = exclusions.expire(now);
            let expiries = exclusions.active().map(|(_, exclusion)| exclusion.until);
            let next = expiries.chain(exclusions.denials.values().filter_map(Denials::next_expiry)).min();
            let summary = exclusions.summary();
            if let Some(when) = next {
                self.agenda.at(when, Task::Exclusions);
            }
            if has_eased {
                self.recount(key.name());
                self.provision_at_once();
                self.cluster_changed();
            }
            if let (Some((_, message)), Some(pool)) = (summary, self.cluster.pools.get(&key)) {
                self.remind(
                    Report::error("avoiding offerings")
                        .about(Kind::NodePool, &pool.metadata)
                        .event("OfferingsExcluded")
                        .detail(message),
                );
            }
        }
    }

    /// When every type has been denied, the type was never the problem. The pool rests, then starts afresh.
    pub(crate) fn check_for_blanket_denial(&mut self, pool: &joiner_model::Pool) {
        let (now, exclusions) = (self.now, &mut self.pool_state(&pool.name).exclusions);
        let is_blanket = !exclusions.is_probing
            && !exclusions.denials.is_empty()
            && exclusions.denials.values().all(Denials::nothing_launches);
        if is_blanket && pool.available.is_clear() {
            let message = format!(
                "no instance type is authorised, so check the controller's permissions and the organisation's policies: {}",
                exclusions.last_denial
            );
            exclusions.denials.clear();
            exclusions.add(now, Scope::Pool, BLANKET_DENIAL, "Unauthorized", &message);
            if let Some(pool) = self.cluster.pools.get(&pool.name.as_str().into()) {
                self.emit(
                    Report::error("not authorised to launch")
                        .about(Kind::NodePool, &pool.metadata)
                        .event("Unauthorized")
                        .detail(message),
                );
            }
            self.exclusions_changed(&pool.name);
        }
    }
}
