//! Handles the requests that launch nothing, with an error that does not say what to avoid. `replies` passes them on.
//!
//! Such a fault often passes, and avoiding anything would only buy costlier nodes, so the request is first repeated. If
//! it keeps failing, the offerings that carry the error are avoided. If the error then moves to other offerings, the
//! exclusion is replaced by one of all that has the labels that they share, and so on up to the whole pool. Replacing
//! matters: the cheap offerings must come back together with the expensive ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::{Labels, Time, keys};
use joiner_model::{Catalog, OfferingKey};

use super::replies::LaunchOutcome;
use super::{Exclusions, Scope, UNEXPLAINED, has_labels};
use crate::cloud::{Cause, Failure};
use crate::time::{minutes, seconds};

/// This outlasts the ten seconds or so that a new permission takes to spread through a cloud.
const PATIENCE: Duration = seconds(15);
/// This is longer than any exclusion that is made here, so that a fault that outlasts one is not waited out again.
const MEMORY: Duration = minutes(6);
/// A fault may be confined to one value of these labels, or of the GPU's maker. The maker and the architecture stand
/// for the image.
const TRAITS: [&str; 4] = [keys::INSTANCE_TYPE, keys::ZONE, keys::CAPACITY_TYPE, keys::ARCH];

#[derive(Default)]
pub(super) struct UnclassifiedFailures {
    /// The streaks are listed by the cheapest offering of their request.
    streaks: BTreeMap<OfferingKey, Streak>,
    /// The blamed machines that the present exclusion rests on.
    failed: BTreeSet<OfferingKey>,
    /// What is excluded because of them.
    scopes: Vec<Scope>,
}

struct Streak {
    first: Time,
    last: Time,
}

impl Exclusions {
    /// Returns whether some of the request's offerings are now avoided.
    pub(super) fn learn_of_unclassified(&mut self, now: Time, catalog: &Catalog, outcome: &LaunchOutcome) -> bool {
        let is_unexplained = |failure: &&Failure| matches!(failure.cause, Cause::Other | Cause::ActionDenied);
        let failures: Vec<&Failure> = outcome.failures.iter().filter(is_unexplained).collect();
        let (Some(failure), Some(cheapest)) = (failures.first(), outcome.asked.first()) else { return false };
        let blamed: BTreeSet<OfferingKey> = failures.iter().flat_map(|each| outcome.blamed(each)).cloned().collect();
        let is_open = self.unclassified.scopes.iter().any(|scope| self.is_active(scope));
        let is_relapse = blamed.iter().all(|machine| self.was_lately_suspected(now, catalog, machine));
        let unclassified = &mut self.unclassified;
        unclassified.streaks.retain(|_, streak| now < streak.last + MEMORY);
        let streak = unclassified.streaks.entry(cheapest.clone()).or_insert(Streak { first: now, last: now });
        streak.last = now;
        let scopes = if !is_open {
            if now < streak.first + PATIENCE && !is_relapse {
                return false;
            }
            unclassified.failed.clone_from(&blamed);
            blamed.into_iter().map(Scope::Offering).collect()
        } else if !blamed.is_disjoint(&unclassified.failed) {
            // This request was in flight when the exclusion began, so it confirms nothing.
            return true;
        } else {
            unclassified.failed.extend(blamed);
            vec![Scope::Labelled(shared_labels(catalog, &unclassified.failed))]
        };
        for replaced in std::mem::replace(&mut self.unclassified.scopes, scopes.clone()) {
            if is_open
                && !scopes.contains(&replaced)
                && let Some(exclusion) = self.scopes.get_mut(&replaced)
            {
                exclusion.is_active = false;
            }
        }
        for scope in scopes {
            self.add(now, scope, UNEXPLAINED, failure.reason, &failure.message);
        }
        true
    }

    fn was_lately_suspected(&self, now: Time, catalog: &Catalog, machine: &OfferingKey) -> bool {
        self.scopes.iter().any(|(scope, exclusion)| now < exclusion.until + MEMORY && covers(scope, catalog, machine))
    }

    /// A launch shows that no fault covers the whole pool, nor all that is like this machine.
    pub(super) fn clear_suspicions(&mut self, catalog: &Catalog, asked: &[OfferingKey], launched: &OfferingKey) {
        self.sold_out_replies = 0;
        self.unclassified.streaks.retain(|machine, _| !asked.contains(machine));
        self.unclassified.scopes.clear();
        self.scopes.retain(|scope, _| !covers(scope, catalog, launched));
    }
}

/// Whether it is a scope of labels that the machine has.
fn covers(scope: &Scope, catalog: &Catalog, machine: &OfferingKey) -> bool {
    let Scope::Labelled(labels) = scope else { return false };
    catalog.find(machine).is_some_and(|id| has_labels(catalog, id, labels))
}

fn shared_labels(catalog: &Catalog, machines: &BTreeSet<OfferingKey>) -> Labels {
    let offerings: Vec<_> = machines.iter().filter_map(|machine| catalog.find(machine)).collect();
    let mut shared = Labels::new();
    for key in TRAITS.into_iter().chain(catalog.provider.labels.gpu_maker) {
        let mut values = offerings.iter().map(|id| catalog.label(*id, key));
        if let Some(Some(first)) = values.next()
            && values.all(|value| value == Some(first))
        {
            shared.insert(key.into(), first.into());
        }
    }
    shared
}
