//! Pools' limits and the cluster's caps.
//!
//! A launch may exceed one only by the nodes that a command is removing, or that another leader has just requested.
//! Such an overshoot is then watched until it is gone. A limit that is lowered, or a price that rises, starts
//! none.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use joiner_api::{DisruptionReason, Time};
use joiner_model::limits::{CLUSTER_PRICE, charge, shown};
use joiner_model::{Node, Resources};

use super::budgets::do_others_use_up_budget;
use super::config::Config;
use super::disruption::{has_movable_pods, is_pinned};
use super::ledger::{ClaimRequest, Counted, Launch, Ledger, TRANSIT, is_marked};
use super::{Invariant, Violation};
use crate::world::World;

/// How long a controller that runs normally may leave an overshoot that no command accounts for.
const MAX_OVERSHOOT: Duration = Duration::from_secs(120);
/// How long commands may account for one overshoot. Each is called off after 35 minutes.
const MAX_OVERLAP: Duration = Duration::from_secs(40 * 60);
/// How long it may take to notice that a reservation has ended, and its instances cost money.
const RESERVATION_LAG: Duration = Duration::from_secs(300);

/// A limit of a pool, or without a pool a cap.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bound {
    pool: Option<String>,
    pub resource: String,
}

impl Bound {
    /// Those that a node of this pool counts against.
    pub fn all_of(config: &Config, pool: &str) -> Vec<Bound> {
        let limits = config.pool(pool).into_iter().flat_map(|pool| pool.spec.limits.keys());
        let own = limits.map(|resource| Bound { pool: Some(pool.into()), resource: resource.clone() });
        own.chain(config.caps.keys().map(|cap| Bound { pool: None, resource: cap.to_string() })).collect()
    }

    pub fn amount(&self, config: &Config) -> i64 {
        let amount = match &self.pool {
            Some(pool) => {
                let limit = config.pool(pool).and_then(|pool| pool.spec.limits.get(&self.resource));
                limit.map(|limit| Resources::amount(&self.resource, *limit))
            }
            None => config.caps.get(self.resource.as_str()).copied(),
        };
        amount.unwrap_or(i64::MAX)
    }

    /// The most that it has allowed since `moment`.
    fn highest_since(&self, ledger: &Ledger, moment: Time) -> i64 {
        ledger.configs.since(moment).iter().map(|config| self.amount(config)).max().unwrap_or(i64::MAX)
    }

    pub fn covers(&self, launch: &Launch) -> bool {
        self.pool.as_ref().is_none_or(|pool| *pool == launch.pool)
    }

    /// What the instances take of it, each at the lowest price that it has had since `moment`.
    fn usage<'a>(&self, ledger: &Ledger, instances: impl Iterator<Item = &'a Counted<'a>>, moment: Time) -> i64 {
        let mut used = 0;
        for Counted { launch, node } in instances.filter(|each| self.covers(each.launch)) {
            let is_reserved = launch.last_reserved.is_some_and(|last| moment <= last + RESERVATION_LAG);
            let prices = ledger
                .configs
                .since(moment)
                .iter()
                .map(|config| config.price_range(launch.list_price, &launch.labels).0);
            let price = if is_reserved { 0.0 } else { prices.fold(f64::MAX, f64::min) };
            let predicted = charge(&self.resource, &launch.capacity, price, launch.is_spot);
            let reported = node.as_ref().map(|node| charge(&self.resource, &node.capacity, price, launch.is_spot));
            used += predicted.min(reported.unwrap_or(predicted));
        }
        used
    }

    fn violation(&self, world: &World, used: i64, allowed: i64, when: &str) -> Violation {
        let show = |amount: i64| match self.pool {
            Some(_) => Resources::quantity(&self.resource, amount).to_string(),
            None => shown(&self.resource, amount).to_string(),
        };
        let invariant = if self.pool.is_some() { Invariant::Limit } else { Invariant::Cap };
        world.violation(invariant, format!("{self}: {} of {} {when}", show(used), show(allowed)))
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pool {
            Some(pool) => write!(f, "{} of NodePool {pool}", self.resource),
            None => f.write_str(&self.resource),
        }
    }
}

struct Overshoot {
    /// When the launch that began it happened, and the horizon of its request.
    began: Time,
    horizon: Time,
    /// When it was last accounted for.
    last_excused: Time,
    is_reported: bool,
}

/// A launch that exceeded a bound and seemed to replace nothing. Its command's marks may be waiting behind slow writes.
struct UnexplainedLaunch {
    violation: Violation,
    at: Time,
    excess: i64,
    /// What each node that seemed to stay takes of the bound.
    charges: Vec<(String, i64)>,
}

impl UnexplainedLaunch {
    fn is_explained(&self, ledger: &Ledger) -> bool {
        let marked = self.charges.iter().filter(|(node, _)| ledger.has_mark_since(node, self.at));
        marked.map(|(_, charge)| charge).sum::<i64>() >= self.excess
    }
}

#[derive(Default)]
pub struct Limits {
    unexplained: Vec<UnexplainedLaunch>,
    overshoots: BTreeMap<Bound, Overshoot>,
    /// By node: since when it has had the disruption taint.
    marked_since: BTreeMap<String, Time>,
}

/// The instances that whoever sent the request had to count as staying.
pub fn staying<'a>(
    ledger: &'a Ledger,
    counted: &'a [Counted],
    request: &'a ClaimRequest,
) -> impl Iterator<Item = &'a Counted<'a>> {
    counted.iter().filter(move |each| {
        let is_replaced = each.node.as_ref().is_some_and(|node| ledger.was_marked_since(node, request.horizon));
        let is_from_other_leader = ledger
            .claim_requests
            .get(&each.launch.claim)
            .is_some_and(|other| ledger.are_from_overlapping_leaders(request, other));
        !is_replaced && !is_from_other_leader
    })
}

impl Limits {
    /// Whether a launch has taken some limit or cap over, and it has not come back since.
    pub fn has_overshoot(&self) -> bool {
        !self.overshoots.is_empty()
    }

    pub fn check_launch(&mut self, world: &World, ledger: &Ledger, request: &ClaimRequest) {
        let now = world.store.now;
        for bound in Bound::all_of(ledger.configs.current(), &request.pool) {
            let counted = ledger.counted(world);
            let allowed = bound.highest_since(ledger, request.horizon);
            if bound.usage(ledger, counted.iter(), request.horizon) <= allowed {
                continue;
            }
            let used = bound.usage(ledger, staying(ledger, &counted, request), request.horizon);
            // Two leaders may have exceeded the bound while this request waited. That overshoot has its own time limit.
            let predates_overshoot = self.overshoots.get(&bound).is_some_and(|known| request.horizon < known.horizon)
                && ledger.have_leaders_overlapped_since(request.horizon);
            if used > allowed && !predates_overshoot {
                let charge_of = |each: &Counted| {
                    let name = each.node.as_ref()?.metadata.name.clone();
                    Some((name, bound.usage(ledger, std::iter::once(each), request.horizon)))
                };
                self.unexplained.push(UnexplainedLaunch {
                    violation: bound.violation(world, used, allowed, "after a launch that replaces nothing"),
                    at: now,
                    excess: used - allowed,
                    charges: staying(ledger, &counted, request).filter_map(charge_of).collect(),
                });
            }
            let overshoot = Overshoot { began: now, horizon: request.horizon, last_excused: now, is_reported: false };
            self.overshoots.entry(bound).or_insert(overshoot);
        }
    }

    /// Returns the violations of the launches that no mark has explained by `now`, although one has had the time.
    pub fn take_unexplained(&mut self, ledger: &Ledger, now: Time) -> Vec<Violation> {
        self.unexplained.retain(|launch| !launch.is_explained(ledger));
        self.unexplained.extract_if(.., |launch| launch.at + TRANSIT < now).map(|launch| launch.violation).collect()
    }

    pub fn audit(&mut self, world: &World, ledger: &Ledger) -> Vec<Violation> {
        if self.overshoots.is_empty() {
            self.marked_since.clear();
            return Vec::new();
        }
        let now = world.store.now;
        let counted = ledger.counted(world);
        let marked = counted.iter().filter_map(|each| each.node.as_deref()).filter(|node| is_marked(node));
        let since = |node: &Node| self.marked_since.get(&node.metadata.name).copied().unwrap_or(now);
        self.marked_since = marked.map(|node| (node.metadata.name.clone(), since(node))).collect();
        let is_replaced = |each: &Counted| {
            let since = each.node.as_ref().and_then(|node| self.marked_since.get(&node.metadata.name));
            since.is_some_and(|since| now < *since + MAX_OVERLAP)
        };
        // After a change of prices, Joiner cannot tell its own overshoot of the bill from one that the change has caused.
        self.overshoots.retain(|bound, overshoot| {
            bound.resource != CLUSTER_PRICE || !ledger.configs.have_prices_changed_since(overshoot.began)
        });
        self.overshoots.retain(|bound, overshoot| {
            bound.usage(ledger, counted.iter(), overshoot.horizon) > bound.highest_since(ledger, overshoot.horizon)
        });
        let kept_over_limit = self.kept_over_pool_limits(world, ledger, &counted);
        let mut found = Vec::new();
        for (bound, overshoot) in &mut self.overshoots {
            let allowed = bound.highest_since(ledger, overshoot.horizon);
            let is_to_go = |each: &Counted| {
                is_replaced(each) || bound.pool.is_none() && kept_over_limit.contains(&each.launch.claim)
            };
            let used = bound.usage(ledger, counted.iter().filter(|each| !is_to_go(each)), overshoot.horizon);
            let is_surplus = |each: &Counted| bound.covers(each.launch) && each.launch.at >= overshoot.began;
            let is_kept = |each: &Counted| is_kept_by_user(world, ledger, each);
            let fits_without = |kept: bool| {
                let is_left_out = |each: &Counted| is_to_go(each) || is_surplus(each) && is_kept(each) == kept;
                let rest = counted.iter().filter(|each| !is_left_out(each));
                bound.usage(ledger, rest, overshoot.horizon) <= allowed
            };
            // Where a kept node must go in any case, and that would be enough, the others need not go.
            let waits_for_kept_node = fits_without(true) && !fits_without(false);
            if used <= allowed || waits_for_kept_node || counted.iter().filter(|each| is_surplus(each)).all(is_kept) {
                overshoot.last_excused = now;
            }
            let deadline = overshoot.last_excused.max(world.delays.steady_since()) + MAX_OVERSHOOT;
            if now > deadline && !overshoot.is_reported {
                overshoot.is_reported = true;
                found.push(bound.violation(world, used, allowed, "two minutes after the last command or fault"));
            }
        }
        found
    }

    /// The claims that are over their pool's limit, and that the user keeps. They must go in any case, so no other
    /// node need go for a cap in their place.
    fn kept_over_pool_limits(&self, world: &World, ledger: &Ledger, counted: &[Counted]) -> Vec<String> {
        let mut kept: Vec<String> = Vec::new();
        for (bound, overshoot) in self.overshoots.iter().filter(|(bound, _)| bound.pool.is_some()) {
            let allowed = bound.highest_since(ledger, overshoot.horizon);
            for each in counted.iter().filter(|each| bound.covers(each.launch) && each.launch.at >= overshoot.began) {
                let others = counted.iter().filter(|other| !kept.contains(&other.launch.claim));
                if bound.usage(ledger, others, overshoot.horizon) > allowed && is_kept_by_user(world, ledger, each) {
                    kept.push(each.launch.claim.clone());
                }
            }
        }
        kept
    }
}

/// A surplus node with pods stays for as long as the user pauses disruption, protects one of them, or has set a
/// budget that other nodes use up.
fn is_kept_by_user(world: &World, ledger: &Ledger, instance: &Counted) -> bool {
    let Some(node) = &instance.node else { return false };
    let must_wait = ledger.configs.current().is_paused
        || do_others_use_up_budget(world, ledger, node, DisruptionReason::Underutilized);
    is_pinned(world, node) || must_wait && has_movable_pods(world, node)
}
