//! Holds the room that is booked for each ProvisioningRequest. Every snapshot counts that room as taken.
//! `actions::bookings` keeps it current, and a new process works it out again.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::Time;
use joiner_model::{Key, Pod};

/// The booked room on each host, as one index of a pod set for each pod. A host is named after its claim, or after its
/// node if it has no claim.
pub type Places = BTreeMap<String, Vec<usize>>;

/// The pods of one pod set that have yet to arrive.
#[derive(Clone, Debug, PartialEq)]
pub struct AwaitedPods {
    pub pod: Arc<Pod>,
    pub count: usize,
}

#[derive(Default)]
pub struct Bookings {
    by_request: BTreeMap<Key, Booking>,
}

#[derive(Default)]
pub struct Booking {
    /// The request's UID and the attempt that all the rest is about.
    basis: (String, u32),
    pod_sets: Vec<AwaitedPods>,
    places: Places,
    /// Why the last plan did not place every pod. It is `None` if it did, or if there has been none.
    shortfall: Option<String>,
    last_plan: Option<Time>,
    has_last_plan_launched: bool,
    /// Since when each of the attempt's nodes has been unable to take its pods, by the name of its claim.
    unfit_since: BTreeMap<String, Time>,
    template_missing_since: Option<Time>,
    /// The request's pods that have been seen on a node, by UID. Some may have finished before the last one is bound.
    bound_pods: BTreeMap<Box<str>, Arc<Pod>>,
}

impl Bookings {
    pub fn get(&self, request: &Key) -> Option<&Booking> {
        self.by_request.get(request)
    }

    pub fn get_mut(&mut self, request: &Key) -> Option<&mut Booking> {
        self.by_request.get_mut(request)
    }

    /// Returns the request's booking, which starts afresh with each attempt.
    pub fn entry(&mut self, request: &Key, uid: &str, attempt: u32) -> &mut Booking {
        let basis = (uid.to_owned(), attempt);
        let booking = self.by_request.entry(request.clone()).or_default();
        if booking.basis != basis {
            *booking = Booking { basis, ..Booking::default() };
        }
        booking
    }

    pub fn remove(&mut self, request: &Key) -> Option<Booking> {
        self.by_request.remove(request)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Booking)> {
        self.by_request.iter()
    }

    /// Each pod that has room booked on the host, with its request.
    pub fn on<'a>(&'a self, host: &'a str) -> impl Iterator<Item = (&'a Key, &'a Arc<Pod>)> {
        self.by_request.iter().flat_map(move |(request, booking)| {
            let sets = booking.places.get(host).into_iter().flatten();
            sets.map(move |set| (request, &booking.pod_sets[*set].pod))
        })
    }
}

impl Booking {
    pub fn pod_sets(&self) -> &[AwaitedPods] {
        &self.pod_sets
    }

    pub fn places(&self) -> &Places {
        &self.places
    }

    /// The index of the pod set of each pod that has no room yet.
    pub fn unplaced(&self) -> Vec<usize> {
        let mut left: Vec<usize> = self.pod_sets.iter().map(|set| set.count).collect();
        for set in self.places.values().flatten() {
            left[*set] = left[*set].saturating_sub(1);
        }
        left.into_iter().enumerate().flat_map(|(set, count)| std::iter::repeat_n(set, count)).collect()
    }

    /// The `places` refer to these `pod_sets`. Returns whether the places have changed.
    pub fn set_places(&mut self, pod_sets: Vec<AwaitedPods>, places: Places) -> bool {
        self.pod_sets = pod_sets;
        std::mem::replace(&mut self.places, places) != self.places
    }

    pub fn place(&mut self, host: &str, pod_set: usize) {
        self.places.entry(host.into()).or_default().push(pod_set);
    }

    pub fn bound_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.bound_pods.values()
    }

    pub fn note_bound_pods<'a>(&mut self, pods: impl Iterator<Item = &'a Arc<Pod>>) {
        self.bound_pods.extend(pods.map(|pod| (pod.uid.clone(), pod.clone())));
    }

    pub fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    pub fn last_plan(&self) -> Option<Time> {
        self.last_plan
    }

    pub fn has_last_plan_launched(&self) -> bool {
        self.has_last_plan_launched
    }

    pub fn note_plan(&mut self, now: Time, shortfall: Option<String>, has_new_nodes: bool) {
        self.last_plan = Some(now);
        self.has_last_plan_launched = has_new_nodes && shortfall.is_none();
        self.shortfall = shortfall;
    }

    pub fn unfit_since(&self) -> &BTreeMap<String, Time> {
        &self.unfit_since
    }

    /// These are all of the claims that are unfit now.
    pub fn note_unfit(&mut self, claims: impl Iterator<Item = String>, now: Time) {
        let with_time = |claim: String| {
            let since = self.unfit_since.get(&claim).copied().unwrap_or(now);
            (claim, since)
        };
        self.unfit_since = claims.map(with_time).collect();
    }

    pub fn template_missing_since(&self) -> Option<Time> {
        self.template_missing_since
    }

    pub fn note_templates(&mut self, is_one_missing: bool, now: Time) {
        self.template_missing_since = is_one_missing.then(|| self.template_missing_since.unwrap_or(now));
    }
}
