//! Finds devices for claims by backtracking, and keeps count of what it has given out.
//!
//! It reads a snapshot's [`Devices`] and never changes them, and asks `selectors` which devices a request accepts.

use std::collections::BTreeMap;

use joiner_api::Quantity;
use rustc_hash::FxHashMap;

use super::selectors::Selectors;
use super::{Allocated, Allocation, Device, DeviceClaim, DeviceProblem, Devices, Request, Slice, qualified};
use crate::{Key, NodeRule, Pod};

/// This limit ends a search among many alike devices that cannot succeed.
const MAX_STEPS: usize = 20_000;
/// Two requests with Kubernetes' most alternatives make this many.
const MAX_CHOICES: usize = 64;
/// Kubernetes' limit for one claim.
const MAX_DEVICES: usize = 32;

/// Says whether the pod could have a node that passes all of these rules.
pub type Admits<'f> = &'f mut dyn FnMut(&[&NodeRule]) -> bool;

/// What one claim of a pod has. A claim that is yet to be made from its template has no key.
pub struct Grant {
    pub claim: Option<Key>,
    pub allocation: Allocation,
}

/// A published device, with what has been allocated of it.
struct Unit<'a> {
    slice: &'a Slice,
    device: &'a Device,
    holders: i64,
    /// How much of each of the device's capacities is taken, in thousandths.
    consumed: BTreeMap<&'a str, i64>,
}

/// A device that would do for a request.
#[derive(Clone)]
struct Pick<'a> {
    /// An index into the allocator's units.
    unit: usize,
    /// What the request would take of each of the device's capacities, in thousandths.
    amounts: Vec<(&'a str, i64)>,
}

/// One device that is to be found.
struct Slot<'a> {
    /// An index into the claims being allocated.
    claim: usize,
    request: &'a Request,
    options: Vec<Pick<'a>>,
}

pub struct Allocator<'a> {
    devices: &'a Devices,
    units: Vec<Unit<'a>>,
    by_node: FxHashMap<Option<&'a str>, Vec<usize>>,
    /// What is left of each shared counter, by driver, pool, counter set and name.
    counters: FxHashMap<[&'a str; 4], i64>,
    granted: BTreeMap<Key, Allocation>,
    selectors: Selectors<'a>,
    verdicts: FxHashMap<(&'a str, usize), Result<bool, String>>,
}

impl<'a> Allocator<'a> {
    pub fn new(devices: &'a Devices) -> Self {
        Self::with_slices(devices, devices.current_slices())
    }

    /// Allocates from these slices alone.
    pub(super) fn with_slices(devices: &'a Devices, slices: impl Iterator<Item = &'a Slice>) -> Self {
        let mut allocator = Self {
            devices,
            units: Vec::new(),
            by_node: FxHashMap::default(),
            counters: FxHashMap::default(),
            granted: BTreeMap::new(),
            selectors: Selectors::new(),
            verdicts: FxHashMap::default(),
        };
        let mut indices: FxHashMap<[&str; 3], usize> = FxHashMap::default();
        for slice in slices {
            allocator.counters.extend(counters(slice, &slice.counters));
            for device in &slice.devices {
                indices.insert([&slice.driver, &slice.pool, &device.name], allocator.units.len());
                allocator.by_node.entry(device.node.as_deref()).or_default().push(allocator.units.len());
                allocator.units.push(Unit { slice, device, holders: 0, consumed: BTreeMap::new() });
            }
        }
        let allocated = devices.claims.values().flat_map(|claim| &claim.allocation).flat_map(|each| &each.devices);
        for each in allocated.filter(|each| !each.admin_access) {
            let Some(&index) = indices.get(&[&*each.driver, &each.pool, &each.device]) else { continue };
            let amounts = allocator.units[index].device.capacity.keys().filter_map(|name| {
                let mut consumed = each.consumed_capacity.iter();
                Some((name.as_str(), consumed.find(|(own, _)| qualified(&each.driver, own) == *name)?.1.milli()))
            });
            allocator.take(index, &amounts.collect::<Vec<_>>(), 1);
        }
        allocator
    }

    /// Finds devices for all of the pod's claims, among those of `node` and those that are part of no node. A claim
    /// that has devices keeps them, unless `is_freed` says that it is given up.
    pub fn allocate(
        &mut self,
        pod: &Pod,
        node: Option<&str>,
        is_freed: &dyn Fn(&DeviceClaim) -> bool,
        admits: Admits,
    ) -> Result<Vec<Grant>, DeviceProblem> {
        let mut grants = Vec::new();
        let mut open = Vec::new();
        for reference in &pod.device_claims {
            let (key, claim) = self.devices.claim_of(pod, reference)?;
            let granted = key.as_ref().and_then(|key| self.granted.get(key));
            match granted.or(claim.allocation.as_ref().filter(|_| !is_freed(claim))) {
                Some(allocation) => grants.push(Grant { claim: key, allocation: allocation.clone() }),
                None if key.is_some() && open.iter().any(|(other, _)| *other == key) => {}
                None => open.push((key, claim)),
            }
        }
        let claims: Vec<&DeviceClaim> = open.iter().map(|(_, claim)| *claim).collect();
        let rules: Vec<&NodeRule> = grants.iter().flat_map(|grant| &grant.allocation.rules).collect();
        let allocations = self.allocate_claims(&claims, node, &rules, admits)?;
        for ((claim, _), allocation) in open.into_iter().zip(allocations) {
            if let Some(key) = &claim {
                self.granted.insert(key.clone(), allocation.clone());
            }
            grants.push(Grant { claim, allocation });
        }
        Ok(grants)
    }

    /// Whether this allocator has given devices to the claim.
    pub fn has_granted(&self, claim: &Key) -> bool {
        self.granted.contains_key(claim)
    }

    /// Allocates all of the claims or none, on a node that also passes `rules`. Earlier alternatives are tried first.
    pub(super) fn allocate_claims(
        &mut self,
        claims: &[&'a DeviceClaim],
        node: Option<&str>,
        rules: &[&NodeRule],
        admits: Admits,
    ) -> Result<Vec<Allocation>, DeviceProblem> {
        if let Some(field) = claims.iter().find_map(|claim| claim.unsupported) {
            return Err(DeviceProblem::Unsupported(field));
        }
        for requests in choices(claims) {
            let slots = match self.slots(&requests, node, admits) {
                Err(DeviceProblem::NoneFree) => continue,
                slots => slots?,
            };
            let mut search = Search { claims, slots: &slots, picks: Vec::new(), steps: 0 };
            if admits(rules) && search.complete(self, &mut rules.to_vec(), admits) {
                let allocation_of = |claim: usize| {
                    let picked = slots.iter().zip(&search.picks).filter(|(slot, _)| slot.claim == claim);
                    self.allocation(picked.map(|(slot, pick)| &slot.options[*pick]))
                };
                return Ok((0..claims.len()).map(allocation_of).collect());
            }
        }
        Err(DeviceProblem::NoneFree)
    }

    fn slots(
        &mut self,
        requests: &[(usize, &'a Request)],
        node: Option<&str>,
        admits: Admits,
    ) -> Result<Vec<Slot<'a>>, DeviceProblem> {
        let places = node.map(Some).into_iter().chain([None]);
        let mut reached: Vec<usize> = places.filter_map(|place| self.by_node.get(&place)).flatten().copied().collect();
        reached.retain(|index| self.units[*index].device.node_rule.as_ref().is_none_or(|rule| admits(&[rule])));
        let mut slots = Vec::new();
        for &(claim, request) in requests {
            let options = self.options(request, &reached)?;
            let count = request.count.unwrap_or(options.len().max(1));
            if count > options.len().min(MAX_DEVICES) {
                return Err(DeviceProblem::NoneFree);
            }
            slots.extend((0..count).map(|_| Slot { claim, request, options: options.clone() }));
        }
        Ok(slots)
    }

    fn options(&mut self, request: &'a Request, reached: &[usize]) -> Result<Vec<Pick<'a>>, DeviceProblem> {
        let of_class = self.devices.classes.get(&request.class);
        let of_class = of_class.ok_or_else(|| DeviceProblem::ClassMissing(request.class.clone()))?;
        let mut options = Vec::new();
        'units: for &index in reached {
            let Unit { slice, device, .. } = self.units[index];
            for expression in of_class.iter().chain(&request.selectors) {
                let selects = || self.selectors.selects(expression, &slice.driver, device);
                let verdict = self.verdicts.entry((expression, index)).or_insert_with(selects).clone();
                if !verdict.map_err(|error| DeviceProblem::Selector(expression.clone(), error))? {
                    continue 'units;
                }
            }
            if let Some(amounts) = amounts(request, slice, device) {
                options.push(Pick { unit: index, amounts });
            }
        }
        Ok(options)
    }

    fn is_free(&self, index: usize, amounts: &[(&str, i64)]) -> bool {
        let Unit { slice, device, holders, consumed } = &self.units[index];
        let is_left = |(name, amount): &(&str, i64)| {
            consumed.get(name).unwrap_or(&0).saturating_add(*amount) <= device.capacity[*name].value.milli()
        };
        let is_counted = |(name, amount)| self.counters.get(&name).is_some_and(|left| amount <= *left);
        amounts.iter().all(is_left)
            && if *holders > 0 { device.is_divisible } else { counters(slice, &device.counters).all(is_counted) }
    }

    /// Allocates these amounts of a unit, or releases them if `sign` is -1.
    fn take(&mut self, index: usize, amounts: &[(&'a str, i64)], sign: i64) {
        let unit = &mut self.units[index];
        for (name, amount) in amounts {
            let consumed = unit.consumed.entry(name).or_default();
            *consumed = consumed.saturating_add(amount.saturating_mul(sign));
        }
        let was_held = unit.holders > 0;
        unit.holders += sign;
        // A device takes from the shared counters once, however many claims hold it.
        if was_held == (unit.holders > 0) {
            return;
        }
        for (name, amount) in counters(unit.slice, &unit.device.counters) {
            let left = self.counters.entry(name).or_default();
            *left = left.saturating_sub(amount.saturating_mul(sign));
        }
    }

    fn allocation<'p>(&self, picks: impl Iterator<Item = &'p Pick<'p>>) -> Allocation {
        let mut allocation = Allocation::default();
        for Pick { unit: index, amounts } in picks {
            let Unit { slice, device, .. } = self.units[*index];
            if let Some(rule) = &device.node_rule
                && !allocation.rules.contains(rule)
            {
                allocation.rules.push(rule.clone());
            }
            allocation.devices.push(Allocated {
                driver: slice.driver.clone(),
                pool: slice.pool.clone(),
                device: device.name.clone(),
                consumed_capacity: amounts
                    .iter()
                    .map(|(name, each)| (name.to_string(), Quantity::from_milli(*each)))
                    .collect(),
                admin_access: false,
            });
        }
        allocation
    }
}

/// The ways to choose one alternative of each request, the most preferred first. Each request comes with its claim's index.
fn choices<'a>(claims: &[&'a DeviceClaim]) -> Vec<Vec<(usize, &'a Request)>> {
    let mut choices = vec![Vec::new()];
    for (index, claim) in claims.iter().enumerate() {
        for alternatives in &claim.requests {
            let longer = choices.iter().flat_map(|chosen| {
                alternatives.iter().map(move |request| [chosen.as_slice(), &[(index, request)]].concat())
            });
            choices = longer.take(MAX_CHOICES).collect();
        }
    }
    choices
}

fn counters<'a>(slice: &'a Slice, sets: &'a super::CounterSets) -> impl Iterator<Item = ([&'a str; 4], i64)> {
    sets.iter().flat_map(move |(set, amounts)| {
        amounts.iter().map(move |(name, amount)| ([&*slice.driver, &*slice.pool, &**set, &**name], amount.milli()))
    })
}

/// What the request would take of a divisible device. `None` if the device is too small for it.
fn amounts<'a>(request: &Request, slice: &Slice, device: &'a Device) -> Option<Vec<(&'a str, i64)>> {
    let wanted: BTreeMap<String, Quantity> =
        request.capacity.iter().map(|(name, amount)| (qualified(&slice.driver, name), *amount)).collect();
    if !wanted.iter().all(|(name, amount)| device.capacity.get(name).is_some_and(|own| own.value >= *amount)) {
        return None;
    }
    let divided = device.capacity.iter().filter(|_| device.is_divisible);
    divided.map(|(name, own)| Some((name.as_str(), own.taken_by(wanted.get(name).copied())?))).collect()
}

struct Search<'s, 'a> {
    claims: &'s [&'a DeviceClaim],
    slots: &'s [Slot<'a>],
    /// For each slot so far, an index into its options.
    picks: Vec<usize>,
    steps: usize,
}

impl<'a> Search<'_, 'a> {
    /// Fills the remaining slots, or leaves everything as it was.
    fn complete<'r>(&mut self, allocator: &mut Allocator<'a>, rules: &mut Vec<&'r NodeRule>, admits: Admits) -> bool
    where
        'a: 'r,
    {
        let at = self.picks.len();
        let Some(slot) = self.slots.get(at) else { return true };
        // The devices of one request are taken in order, so that each set is tried once.
        let is_sibling = |other: &Slot| other.claim == slot.claim && std::ptr::eq(other.request, slot.request);
        let first = self.picks.last().filter(|_| is_sibling(&self.slots[at - 1])).map_or(0, |last| last + 1);
        let to_follow = self.slots[at + 1..].iter().take_while(|other| is_sibling(other)).count();
        for pick in first..slot.options.len() - to_follow {
            let Pick { unit: index, amounts } = &slot.options[pick];
            let device = allocator.units[*index].device;
            if self.steps > MAX_STEPS || !allocator.is_free(*index, amounts) || !self.agrees(allocator, slot, device) {
                continue;
            }
            self.steps += 1;
            let known = rules.len();
            if let Some(rule) = &device.node_rule
                && !rules.contains(&rule)
            {
                rules.push(rule);
            }
            allocator.take(*index, amounts, 1);
            self.picks.push(pick);
            if (rules.len() == known || admits(rules)) && self.complete(allocator, rules, admits) {
                return true;
            }
            self.picks.pop();
            allocator.take(*index, amounts, -1);
            rules.truncate(known);
        }
        false
    }

    /// Whether the device has each attribute that the claim's devices must agree on, as the others have it.
    fn agrees(&self, allocator: &Allocator, slot: &Slot, device: &Device) -> bool {
        self.claims[slot.claim].match_attributes.iter().all(|constraint| {
            let name = &constraint.name;
            let is_bound = |each: &Slot| each.claim == slot.claim && constraint.binds(each.request);
            let mut others = self.slots.iter().zip(&self.picks).filter(|(other, _)| is_bound(other));
            let own = device.attributes.get(name);
            !is_bound(slot)
                || own.is_some()
                    && others.all(|(other, pick)| {
                        allocator.units[other.options[*pick].unit].device.attributes.get(name) == own
                    })
        })
    }
}
