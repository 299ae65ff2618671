//! Remembers the offerings that a pool avoids because launches have failed, each at the scope where it applies. Each
//! pool learns for itself, because a policy or a mistake that stops one may spare another.
//!
//! `replies` decides what one reply is evidence of. It passes denials by a policy on to `denials`, which `dry_runs`
//! follows up, and errors that name no cause to `unclassified`.

pub mod denials;
pub mod dry_runs;
pub mod replies;
mod unclassified;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use joiner_api::{Labels, ProviderInfo, Time};
use joiner_model::{CapacityType, Catalog, OfferingId, OfferingKey};

use self::denials::Denials;
use self::dry_runs::DryRuns;
use self::unclassified::UnclassifiedFailures;
use crate::cloud::Subnet;
use crate::report::{Problem, some_of};
use crate::time::{backoff, minutes, seconds};

/// How long an exclusion lasts. The time doubles with each repeat.
#[derive(Clone, Copy)]
struct Span {
    first: Duration,
    max: Duration,
}

const USUAL_SPAN: Span = Span { first: minutes(3), max: minutes(15) };

/// For this long after an exclusion has ended, a repeat doubles it.
const STRIKE_MEMORY: Duration = minutes(30);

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
    denials: BTreeMap<CapacityType, Denials>,
    /// The message of the last denial.
    last_denial: String,
    unclassified: UnclassifiedFailures,
    /// How many replies have refused an offering in each zone, since the zone last launched one.
    zone_refusals: BTreeMap<String, u32>,
    zone_failures: BTreeMap<String, replies::ZoneFailures>,
    /// How many replies have found only sold-out offerings, since the last launch.
    sold_out_replies: u32,
    pub dry_runs: DryRuns,
}

/// One thing that is avoided, as users get to see it.
pub struct Avoided {
    pub scope: String,
    pub reason: &'static str,
    pub until: Time,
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

    /// Avoids the offering for a few minutes, or up to the time `until` if that is later.
    pub fn avoid_interrupted(&mut self, now: Time, machine: OfferingKey, until: Time, provider: &ProviderInfo) {
        let message = format!("{} is taking such instances back", provider.compute_service);
        let scope = Scope::Offering(machine);
        self.add(now, scope.clone(), USUAL_SPAN, "Interrupted", &message);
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

    pub fn denials(&self, capacity_type: CapacityType) -> Option<&Denials> {
        self.denials.get(&capacity_type)
    }

    pub fn apply(&self, catalog: &Catalog, subnets: &[Subnet], available: &mut FixedBitSet) {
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
            let (offering, instance_type) = (&catalog.offerings[id], catalog.instance_type(id));
            let covers = |scope: &&Scope| match scope {
                Scope::Pool => true,
                Scope::Labelled(labels) => has_labels(catalog, id, labels),
                Scope::CapacityType(capacity_type) => *capacity_type == offering.capacity_type,
                Scope::Quota { capacity_type, group, from_cpu } => {
                    *capacity_type == offering.capacity_type
                        && instance_type.capacity.cpu >= *from_cpu
                        && (catalog.provider.quota_group)(&instance_type.name) == *group
                }
                Scope::Subnet(_) => is_full(&catalog.zones[offering.zone].name),
                Scope::Zone(zone) => *zone == catalog.zones[offering.zone].name,
                Scope::Offering(_) => false,
            };
            if wide.iter().any(covers)
                || self.denials.get(&offering.capacity_type).is_some_and(|denials| denials.bars(&instance_type.name))
            {
                available.remove(id);
            }
        }
    }

    /// Returns whether anything became usable again.
    pub fn expire(&mut self, now: Time) -> bool {
        let before = self.entries().len();
        for exclusion in self.scopes.values_mut() {
            exclusion.is_active &= exclusion.until > now;
        }
        // An exclusion that has ended is kept for a while, so that a repeat doubles it.
        self.scopes.retain(|_, exclusion| exclusion.until + STRIKE_MEMORY > now);
        if self.scopes.is_empty() {
            self.zone_refusals.clear();
            self.sold_out_replies = 0;
        }
        for denials in self.denials.values_mut() {
            denials.expire(now);
        }
        self.denials.retain(|_, denials| denials.careful_until.is_some());
        self.entries().len() < before
    }

    pub fn next_expiry(&self) -> Option<Time> {
        let expiries = self.active().map(|(_, exclusion)| exclusion.until);
        expiries.chain(self.denials.values().filter_map(Denials::next_expiry)).min()
    }

    pub fn entries(&self) -> Vec<Avoided> {
        let mut entries = Vec::new();
        for (scope, exclusion) in self.active() {
            entries.push(Avoided { scope: scope.to_string(), reason: exclusion.reason, until: exclusion.until });
        }
        for (capacity_type, denials) in &self.denials {
            let until = denials.next_expiry().unwrap_or_default();
            for name in denials.names() {
                entries.push(Avoided {
                    scope: format!("{} {name}", capacity_type.label()),
                    reason: "Unauthorized",
                    until,
                });
            }
        }
        entries
    }

    /// Says what is avoided, for the pool's condition.
    pub fn summary(&self) -> Option<Problem> {
        let entries = self.entries();
        let reason = entries.first()?.reason;
        let cause = self.active().next().map_or(&self.last_denial, |(_, exclusion)| &exclusion.message);
        let list = some_of(
            entries.iter().map(|Avoided { scope, reason, until }| format!("{scope} ({reason}, until {until})")),
        );
        Some(Problem::new(reason, format!("avoiding {list}: {cause}")))
    }

    /// Whether types have been denied, and none has been allowed or is being tried.
    pub fn is_all_denied(&self) -> bool {
        !self.dry_runs.is_running() && !self.denials.is_empty() && self.denials.values().all(Denials::nothing_launches)
    }

    /// When every type has been denied, the type was never the problem. The pool rests, and then starts afresh.
    /// Returns the message for its users.
    pub fn rest_after_blanket_denial(&mut self, now: Time) -> String {
        let message = format!(
            "no instance type is authorised, so check the controller's permissions and the organisation's policies: {}",
            self.last_denial
        );
        self.denials.clear();
        self.add(now, Scope::Pool, BLANKET_DENIAL, "Unauthorized", &message);
        message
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
