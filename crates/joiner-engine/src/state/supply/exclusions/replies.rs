//! Decides what one reply to a launch is evidence of, and adds the exclusions that follow. `controllers::launch` hands
//! it the outcome of each attempt.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Catalog, OfferingKey};

use super::denials::Denials;
use super::{Exclusions, STRIKE_MEMORY, Scope, Span, UNEXPLAINED, USUAL_SPAN};
use crate::cloud::{Cause, Failure};
use crate::state::supply::UNPROVEN_FOR;
use crate::time::{minutes, seconds};

/// So many replies in a row must point the same way before an exclusion goes beyond what they blame.
const CONFIRMATIONS: u32 = 3;
/// This span is short, because other types may launch in the zone, and only a launch can show that.
const REFUSING_ZONE: Span = Span { first: seconds(30), max: minutes(2) };

/// The replies that have blamed a zone since it last launched.
#[derive(Default)]
pub struct ZoneFailures {
    replies: u32,
    /// Whether one of them brought no instance in any other zone either.
    has_failed_request: bool,
    last: Time,
}

/// One request and its definite outcome.
pub struct LaunchOutcome<'a> {
    /// The list is empty if another process made the request.
    pub asked: &'a [OfferingKey],
    pub launched: &'a [OfferingKey],
    pub failures: &'a [Failure],
}

impl LaunchOutcome<'_> {
    /// An error that names nothing is about the whole request, unless that launched something.
    pub(super) fn blamed<'a>(&'a self, failure: &'a Failure) -> &'a [OfferingKey] {
        match &failure.machine {
            Some(machine) => std::slice::from_ref(machine),
            None if self.launched.is_empty() => self.asked,
            None => &[],
        }
    }

    /// Whether the request launched something, and all that it was denied is in one zone. The policy may be on the
    /// zone.
    fn is_denied_in_one_zone(&self) -> bool {
        let denials = self.failures.iter().filter(|failure| failure.cause == Cause::TypeDenied);
        let zones: BTreeSet<Option<&String>> = denials.map(|each| Some(&each.machine.as_ref()?.zone)).collect();
        !self.launched.is_empty() && zones.len() == 1 && !zones.contains(&None)
    }

    /// Whether the cloud got as far as trying single offerings, so that nothing is wrong with the request as a whole.
    fn is_request_sound(&self) -> bool {
        let is_local = |failure: &Failure| {
            matches!(
                failure.cause,
                Cause::InsufficientCapacity | Cause::NotOffered | Cause::SubnetUnusable(_) | Cause::ZoneFull
            )
        };
        !self.launched.is_empty() || self.failures.iter().any(is_local)
    }
}

impl Exclusions {
    /// Returns whether the next request for the same claims will differ.
    pub fn learn(&mut self, now: Time, catalog: &Catalog, outcome: &LaunchOutcome, denied_for: Duration) -> bool {
        // This comes first, since it must see which of the refusals are new.
        self.learn_of_zones(now, outcome);
        self.count_zone_failures(now, outcome);
        let is_request_sound = outcome.is_request_sound();
        let is_denial_local = outcome.is_denied_in_one_zone();
        let mut has_narrowed = !is_denial_local && self.learn_of_denials(now, catalog, outcome, denied_for);
        for failure in outcome.failures {
            let blamed = outcome.blamed(failure);
            let offerings = || blamed.iter().cloned().map(Scope::Offering).collect();
            let (scopes, span): (Vec<Scope>, Span) = match &failure.cause {
                Cause::InsufficientCapacity | Cause::NotOffered => (offerings(), USUAL_SPAN),
                Cause::TypeDenied if is_denial_local => (offerings(), USUAL_SPAN),
                Cause::Quota => {
                    (blamed.iter().filter_map(|machine| quota_scope(catalog, machine)).collect(), USUAL_SPAN)
                }
                Cause::SubnetUnusable(subnet) => (vec![Scope::Subnet(subnet.clone())], USUAL_SPAN),
                Cause::ZoneFull => {
                    (blamed.iter().map(|machine| Scope::Zone(machine.zone.clone())).collect(), USUAL_SPAN)
                }
                Cause::CapacityTypeClosed(capacity_type) => (vec![Scope::CapacityType(*capacity_type)], USUAL_SPAN),
                Cause::Other | Cause::ActionDenied if is_request_sound && failure.machine.is_some() => {
                    (offerings(), UNEXPLAINED)
                }
                Cause::Other
                | Cause::ActionDenied
                | Cause::TypeDenied
                | Cause::Transient
                | Cause::Stale
                | Cause::Untried => {
                    continue;
                }
            };
            for scope in scopes {
                self.add(now, scope, span, failure.reason, &failure.message);
                has_narrowed = true;
            }
        }
        self.learn_of_untried(now, outcome);
        if !is_request_sound {
            has_narrowed |= self.learn_of_unclassified(now, catalog, outcome);
        }
        for machine in outcome.launched {
            self.clear_suspicions(catalog, outcome.asked, machine);
            if let Some(denials) = self.denials.get_mut(&machine.capacity_type) {
                denials.allow(&machine.instance_type);
            }
        }
        has_narrowed
    }

    /// Whether reply after reply has blamed the zone, so that the next launch there will most likely fail too.
    pub fn is_zone_failing(&self, zone: &str, now: Time) -> bool {
        self.recent_failures(zone, now).is_some_and(|failures| failures.replies >= CONFIRMATIONS)
    }

    /// Whether a request for the zone has come to nothing. That is reason enough to try the zone before others.
    pub fn is_zone_doubtful(&self, zone: &str, now: Time) -> bool {
        self.recent_failures(zone, now).is_some_and(|failures| failures.has_failed_request)
    }

    pub fn unproven_zones(&self, now: Time) -> impl Iterator<Item = &str> {
        let is_unproven =
            move |failures: &ZoneFailures| failures.has_failed_request && now < failures.last + UNPROVEN_FOR;
        self.zone_failures.iter().filter(move |(_, failures)| is_unproven(failures)).map(|(zone, _)| zone.as_str())
    }

    fn recent_failures(&self, zone: &str, now: Time) -> Option<&ZoneFailures> {
        self.zone_failures.get(zone).filter(|failures| now < failures.last + STRIKE_MEMORY)
    }

    fn count_zone_failures(&mut self, now: Time, outcome: &LaunchOutcome) {
        // A quota holds for the whole region, whichever zone the reply names.
        let local = outcome.failures.iter().filter(|failure| failure.cause != Cause::Quota);
        let zones: BTreeSet<&String> = local.filter_map(|failure| Some(&failure.machine.as_ref()?.zone)).collect();
        for zone in zones {
            let failures = self.zone_failures.entry(zone.clone()).or_default();
            failures.replies += 1;
            failures.has_failed_request |= outcome.launched.is_empty();
            failures.last = now;
        }
        for machine in outcome.launched {
            self.zone_failures.remove(&machine.zone);
        }
    }

    /// A zone that refuses one offering after another is avoided whole, or each of its types would cost a request.
    fn learn_of_zones(&mut self, now: Time, outcome: &LaunchOutcome) {
        let mut seen: BTreeSet<&str> = BTreeSet::new();
        for machine in outcome.launched {
            self.zone_refusals.remove(&machine.zone);
            seen.insert(&machine.zone);
        }
        for failure in outcome.failures.iter().filter(|failure| failure.cause == Cause::NotOffered) {
            let Some(machine) = &failure.machine else { continue };
            if self.is_active(&Scope::Offering(machine.clone())) || !seen.insert(&machine.zone) {
                continue;
            }
            let refusals = self.zone_refusals.entry(machine.zone.clone()).or_default();
            *refusals += 1;
            if *refusals >= CONFIRMATIONS {
                self.add(now, Scope::Zone(machine.zone.clone()), REFUSING_ZONE, failure.reason, &failure.message);
            }
        }
    }

    /// Untried offerings count as sold out once reply after reply has found nothing but sold-out ones.
    fn learn_of_untried(&mut self, now: Time, outcome: &LaunchOutcome) {
        let (untried, causes): (Vec<&Failure>, Vec<&Failure>) =
            outcome.failures.iter().partition(|failure| failure.cause == Cause::Untried);
        let Some(cause) = causes.first() else { return };
        if !outcome.launched.is_empty() || causes.iter().any(|failure| failure.cause != Cause::InsufficientCapacity) {
            return;
        }
        self.sold_out_replies += 1;
        if self.sold_out_replies >= CONFIRMATIONS {
            for machine in untried.iter().filter_map(|failure| failure.machine.clone()) {
                self.add(now, Scope::Offering(machine), USUAL_SPAN, cause.reason, &cause.message);
            }
        }
    }

    /// Returns whether the reply has a denial that tells something.
    fn learn_of_denials(
        &mut self,
        now: Time,
        catalog: &Catalog,
        outcome: &LaunchOutcome,
        denied_for: Duration,
    ) -> bool {
        let failures: Vec<&Failure> = outcome.failures.iter().filter(|each| each.cause == Cause::TypeDenied).collect();
        let Some(last) = failures.last() else { return false };
        let Some(capacity_type) = last.machine.as_ref().or(outcome.asked.first()).map(|machine| machine.capacity_type)
        else {
            return false;
        };
        let asked: BTreeSet<&str> = outcome.asked.iter().map(|machine| machine.instance_type.as_str()).collect();
        let mut culprits: BTreeSet<&str> =
            failures.iter().filter_map(|each| Some(each.machine.as_ref()?.instance_type.as_str())).collect();
        if asked.len() == 1 {
            culprits.clone_from(&asked);
        } else if culprits.len() >= asked.len() {
            // Blaming every type of several says only that at least one is denied.
            culprits.clear();
        }
        let denials =
            self.denials.entry(capacity_type).or_insert_with(|| Denials::new(catalog.provider.size_separator));
        if culprits.is_empty() && asked.iter().all(|name| denials.is_known_good(name)) {
            *denials = Denials::new(catalog.provider.size_separator);
        }
        denials.careful_until = Some(now + denied_for);
        for name in culprits {
            denials.deny(name, now + denied_for);
        }
        self.last_denial.clone_from(&last.message);
        self.dry_runs.note_denial(now, denied_for);
        true
    }
}

fn quota_scope(catalog: &Catalog, machine: &OfferingKey) -> Option<Scope> {
    let from_cpu = catalog.instance_type(catalog.find(machine)?).capacity.cpu;
    Some(Scope::Quota {
        capacity_type: machine.capacity_type,
        group: (catalog.provider.quota_group)(&machine.instance_type),
        from_cpu,
    })
}

#[cfg(test)]
mod tests {
    use joiner_model::CapacityType;

    use super::*;

    fn machine(name: &str, zone: &str) -> OfferingKey {
        OfferingKey {
            instance_type: name.into(),
            zone: zone.into(),
            capacity_type: CapacityType::Spot,
            reservation: None,
        }
    }

    #[test]
    fn a_denial_in_one_zone_beside_an_instance_bars_no_type() {
        let asked = [machine("m5.large", "a"), machine("m5.large", "b"), machine("c5.large", "b")];
        let denial = Failure {
            cause: Cause::TypeDenied,
            machine: Some(asked[0].clone()),
            reason: "Denied",
            message: String::new(),
        };
        let outcome = LaunchOutcome { asked: &asked, launched: &asked[2..], failures: &[denial] };
        let mut exclusions = Exclusions::default();
        exclusions.learn(Time(0), &Catalog::default(), &outcome, minutes(60));
        let avoided: Vec<String> = exclusions.entries().into_iter().map(|avoided| avoided.scope).collect();
        assert_eq!(avoided, ["spot m5.large in a"]);
    }

    #[test]
    fn a_zone_counts_as_failing_for_half_an_hour_and_never_for_a_quota() {
        let after_three_replies = |cause: Cause| {
            let asked = [machine("m5.large", "a")];
            let failure = Failure { cause, machine: Some(asked[0].clone()), reason: "Refused", message: String::new() };
            let outcome = LaunchOutcome { asked: &asked, launched: &[], failures: &[failure] };
            let mut exclusions = Exclusions::default();
            for _ in 0..3 {
                exclusions.learn(Time(0), &Catalog::default(), &outcome, minutes(60));
            }
            let failing = [29, 30].map(|later| exclusions.is_zone_failing("a", Time(0) + minutes(later)));
            (failing, [359, 360].map(|later| exclusions.unproven_zones(Time(0) + minutes(later)).count()))
        };
        assert_eq!(after_three_replies(Cause::InsufficientCapacity), ([true, false], [1, 0]));
        assert_eq!(after_three_replies(Cause::Quota), ([false, false], [0, 0]));
    }
}
