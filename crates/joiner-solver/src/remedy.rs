//! Finds the smallest change to a pod or a pool that gets a refused pod a node.
//!
//! The obstacle that `explain` reported suggests the changes, and each is tested by calling [`solve`] again.

use std::fmt;
use std::sync::Arc;

use joiner_api::{Operator, Requirement, Taint};
use joiner_model::{Obstacle, Placement, Plan, Pool, Refusal, Resources, SchedulingSpec, Snapshot, Toleration, limits};

use crate::{Options, solve};

const MAX_CHANGES: usize = 3;
const MAX_POOLS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Tolerate(Taint),
    /// Removes one requirement from the pod's node selector or affinity, or with `None` all of them.
    DropNodeTest(Option<Requirement>),
    LowerRequest {
        resource: String,
        amount: i64,
    },
    DropHostPorts,
    SoftenSpread {
        key: String,
    },
    SoftenAffinity {
        key: String,
        is_anti: bool,
    },
    DropResourceClaims,
    RaisePriority(i32),
    AllowValue {
        key: String,
        value: String,
    },
    DropRequirement(Requirement),
    AddLabel {
        key: String,
        value: String,
    },
    RaiseLimit {
        resource: String,
        by: i64,
    },
    LowerMinValues {
        key: String,
        to: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Remedy {
    /// An index into the snapshot's pools.
    pub pool: usize,
    pub changes: Vec<Change>,
    /// The plan with the changes made, to the pool and to every replica of the pod.
    pub plan: Plan,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tolerate(taint) => write!(f, "give the pod a toleration for {taint}"),
            Self::DropNodeTest(Some(test)) => write!(f, "remove {test} from the pod's node selector or affinity"),
            Self::DropNodeTest(None) => f.write_str("remove the pod's required node affinity"),
            Self::LowerRequest { resource, amount } => {
                write!(f, "lower the pod's request for {resource} to {}", Resources::quantity(resource, *amount))
            }
            Self::DropHostPorts => f.write_str("give the pod other host ports, or none"),
            Self::SoftenSpread { key } => write!(f, "make the pod's spread over {key} ScheduleAnyway"),
            Self::SoftenAffinity { key, is_anti } => {
                write!(f, "make the pod's {}affinity on {key} a preference", if *is_anti { "anti-" } else { "" })
            }
            Self::DropResourceClaims => f.write_str("remove the pod's resourceClaims"),
            Self::RaisePriority(to) => write!(f, "give the pod a priority of {to} or more"),
            Self::AllowValue { key, value } => write!(f, "add {value} to the pool's requirement on {key}"),
            Self::DropRequirement(test) => write!(f, "remove the pool's requirement {test}"),
            Self::AddLabel { key, value } => write!(f, "give the pool the label {key}={value}"),
            Self::RaiseLimit { resource, by } if limits::is_cap(resource) => {
                write!(f, "raise the cap on {resource} by {}", limits::shown(resource, *by))
            }
            Self::RaiseLimit { resource, by } => {
                write!(f, "raise the pool's limit on {resource} by {}", Resources::quantity(resource, *by))
            }
            Self::LowerMinValues { key, to } => write!(f, "lower the pool's minValues for {key} to {to}"),
        }
    }
}

impl Change {
    fn edit_pod(&self, spec: &mut SchedulingSpec) {
        match self {
            Self::Tolerate(taint) => {
                spec.tolerations.push(Toleration {
                    key: taint.key.clone(),
                    operator: "Exists".into(),
                    ..Default::default()
                });
            }
            Self::DropNodeTest(Some(test)) => {
                for term in &mut spec.nodes.terms {
                    term.retain(|each| each != test);
                }
            }
            Self::DropNodeTest(None) => spec.nodes = Default::default(),
            Self::LowerRequest { resource, amount } => spec.requests.set(resource, *amount),
            Self::DropHostPorts => spec.ports.clear(),
            Self::SoftenSpread { key } => {
                for each in spec.spreads.iter_mut().filter(|each| each.key == *key) {
                    each.required = false;
                }
            }
            Self::SoftenAffinity { key, is_anti } => {
                let terms = if *is_anti { &mut spec.anti_affinity } else { &mut spec.affinity };
                for term in terms.iter_mut().filter(|term| term.key == *key) {
                    term.weight.get_or_insert(100);
                }
            }
            Self::RaisePriority(to) => spec.priority = *to,
            _ => {}
        }
    }

    fn edit_pool(&self, pool: &mut Pool) {
        // Offerings that are being avoided stay unavailable under the new requirements.
        let mut avoided = pool.catalog.meeting(&pool.requirements);
        avoided.difference_with(&pool.available);
        match self {
            Self::AllowValue { key, value } => {
                let lists =
                    pool.requirements.iter_mut().filter(|test| test.key == *key && test.operator == Operator::In);
                for test in lists {
                    test.values.push(value.clone());
                }
            }
            Self::DropRequirement(test) => pool.requirements.retain(|each| each != test),
            Self::AddLabel { key, value } => {
                pool.labels.insert(key.clone(), value.clone());
                pool.requirements.push(Requirement::equals(key, value));
            }
            Self::RaiseLimit { resource, by } => {
                for (_, left) in pool.headroom.iter_mut().filter(|(name, _)| name == resource) {
                    *left += by;
                }
            }
            Self::LowerMinValues { key, to } => {
                let tests = pool.requirements.iter_mut().filter(|test| test.key == *key);
                for test in tests {
                    test.min_values = test.min_values.map(|wanted| wanted.min(*to));
                }
            }
            _ => {}
        }
        pool.available = pool.catalog.meeting(&pool.requirements);
        pool.available.difference_with(&avoided);
    }
}

/// The search for a remedy for one pod in one pool.
struct Case<'a> {
    snapshot: &'a Snapshot,
    options: Options,
    pod: usize,
    pool: usize,
}

/// Finds the fewest changes that get the pod a node, trying the nearest misses first. Returns `None` if no known change
/// will do.
pub fn remedy(snapshot: &Snapshot, options: Options, pod: usize, refusal: &Refusal) -> Option<Remedy> {
    let pools: Vec<usize> = match refusal {
        Refusal::Pools(nearest_first) => nearest_first
            .iter()
            .filter_map(|(name, _)| snapshot.pools.iter().position(|pool| pool.name == *name))
            .collect(),
        _ => (0..snapshot.pools.len()).collect(),
    };
    (1..=MAX_CHANGES).find_map(|depth| {
        pools.iter().take(MAX_POOLS).find_map(|&pool| Case { snapshot, options, pod, pool }.search(&[], refusal, depth))
    })
}

impl Case<'_> {
    fn solve(&self, changes: &[Change]) -> Plan {
        let mut snapshot = self.snapshot.clone();
        let before = &self.snapshot.pods[self.pod].spec;
        let mut spec = SchedulingSpec::clone(before);
        for change in changes {
            change.edit_pod(&mut spec);
            let is_shared = matches!(change, Change::RaiseLimit { resource, .. } if limits::is_cap(resource));
            let edited = snapshot.pools.iter_mut().enumerate().filter(|(index, _)| is_shared || *index == self.pool);
            for (_, pool) in edited {
                change.edit_pool(pool);
            }
        }
        let spec = Arc::new(spec);
        let replicas = snapshot.pods.iter_mut().filter(|pod| pod.spec == *before);
        for pod in replicas.map(Arc::make_mut) {
            pod.spec = spec.clone();
            if changes.contains(&Change::DropResourceClaims) {
                pod.device_claims = Box::default();
            }
        }
        solve(&snapshot, self.options)
    }

    fn refusal<'a>(&self, plan: &'a Plan) -> Option<&'a Refusal> {
        if let Placement::Refused(index) = plan.placements[self.pod] { Some(&plan.refusals[index]) } else { None }
    }

    fn works(&self, made: &[Change], more: Change) -> bool {
        self.refusal(&self.solve(&[made, &[more]].concat())).is_none()
    }

    fn obstacle<'a>(&self, refusal: &'a Refusal) -> Option<&'a Obstacle> {
        let Refusal::Pools(pools) = refusal else { return None };
        pools.iter().find(|(name, _)| *name == self.snapshot.pools[self.pool].name).map(|(_, obstacle)| obstacle)
    }

    fn search(&self, made: &[Change], refusal: &Refusal, depth: usize) -> Option<Remedy> {
        self.ideas(made, refusal).into_iter().filter(|idea| !made.contains(idea)).find_map(|idea| {
            let changes = [made, &[idea]].concat();
            let plan = self.solve(&changes);
            let rank = |refusal: &Refusal| self.obstacle(refusal).map(Obstacle::nearness);
            match self.refusal(&plan) {
                None => Some(self.narrowed(Remedy { pool: self.pool, changes, plan })),
                // Only a change that got the pod past its obstacle is worth building on.
                Some(next)
                    if depth > 1 && self.obstacle(next) != self.obstacle(refusal) && rank(next) >= rank(refusal) =>
                {
                    self.search(&changes, next, depth - 1)
                }
                Some(_) => None,
            }
        })
    }

    /// Adds one value to a requirement, in place of removing it, where that is enough.
    fn narrowed(&self, mut remedy: Remedy) -> Remedy {
        for index in 0..remedy.changes.len() {
            let (Change::DropRequirement(test), Placement::New(node)) =
                (&remedy.changes[index], remedy.plan.placements[self.pod])
            else {
                continue;
            };
            let node = &remedy.plan.nodes[node];
            let value = self.snapshot.pools[node.pool].catalog.label(node.offering, &test.key);
            let Some(value) = value.filter(|_| test.operator == Operator::In) else { continue };
            let mut changes = remedy.changes.clone();
            changes[index] = Change::AllowValue { key: test.key.clone(), value: value.into() };
            let plan = self.solve(&changes);
            if self.refusal(&plan).is_none() {
                remedy.changes = changes;
                remedy.plan = plan;
            }
        }
        remedy
    }

    /// Lists the changes that might remove the obstacle. Those that leave the pod as it is come first.
    fn ideas(&self, made: &[Change], refusal: &Refusal) -> Vec<Change> {
        let pool = &self.snapshot.pools[self.pool];
        let spec = &self.snapshot.pods[self.pod].spec;
        let Some(obstacle) = self.obstacle(refusal) else {
            return match refusal {
                Refusal::Unsupported => vec![Change::DropResourceClaims],
                Refusal::LowPriority { least, .. } => vec![Change::RaisePriority(*least)],
                _ => Vec::new(),
            };
        };
        let written = || pool.requirements.iter().filter(|test| !pool.labels.contains_key(&test.key));
        let wider = || written().filter(|test| pool.catalog.decides(&test.key)).cloned().map(Change::DropRequirement);
        let on = |key: &str| {
            written().filter(|test| test.key == key).cloned().map(Change::DropRequirement).collect::<Vec<_>>()
        };
        let (first, last) = match obstacle.clone() {
            Obstacle::NoInstanceType | Obstacle::VolumeTopology | Obstacle::DaemonSets(_) | Obstacle::Unavailable => {
                (wider().collect(), None)
            }
            Obstacle::Taint(taint) => (Vec::new(), Some(Change::Tolerate(taint))),
            Obstacle::Selector(Some(test)) if !pool.catalog.decides(&test.key) => {
                let value = test
                    .values
                    .first()
                    .filter(|_| test.operator == Operator::In && !pool.labels.contains_key(&test.key));
                let offer =
                    value.filter(|_| test.key != joiner_model::NODE_NAME && test.key != joiner_api::keys::HOSTNAME);
                let offer = offer.map(|value| match (test.key.clone(), value.clone()) {
                    (key, value) if on(&key).is_empty() => Change::AddLabel { key, value },
                    (key, value) => Change::AllowValue { key, value },
                });
                (offer.into_iter().collect(), Some(Change::DropNodeTest(Some(test))))
            }
            Obstacle::Selector(test) => (wider().collect(), Some(Change::DropNodeTest(test))),
            Obstacle::TooLarge { resource, most, .. } => {
                (wider().collect(), Some(Change::LowerRequest { resource, amount: most }))
            }
            Obstacle::NoDevices => (wider().collect(), None),
            Obstacle::NoTypeFitsAll => (wider().collect(), self.smaller_request(made, &spec.requests)),
            Obstacle::HostPort => (Vec::new(), Some(Change::DropHostPorts)),
            Obstacle::Spread { key } => (on(&key), Some(Change::SoftenSpread { key })),
            Obstacle::Affinity { key } => (on(&key), Some(Change::SoftenAffinity { key, is_anti: false })),
            Obstacle::AntiAffinity { key } => (on(&key), Some(Change::SoftenAffinity { key, is_anti: true })),
            Obstacle::Limit { resource } if resource == limits::SPOT_CPU => (Vec::new(), None),
            Obstacle::Limit { resource } => (Vec::new(), Some(self.higher_limit(made, resource))),
            Obstacle::MinValues { key, wanted } => {
                let lowered = |to: i64| Change::LowerMinValues { key: key.clone(), to: to as usize };
                (Vec::new(), Some(lowered(greatest(1, wanted as i64 - 1, |to| self.works(made, lowered(to))))))
            }
        };
        first.into_iter().chain(last).collect()
    }

    /// The request that need be lowered by the least share.
    fn smaller_request(&self, made: &[Change], requests: &Resources) -> Option<Change> {
        let options =
            requests.iter().filter(|(name, amount)| *name != "pods" && *amount > 0).filter_map(|(name, amount)| {
                let unit = if amount > 1 << 30 { 1 << 20 } else { 1 };
                let lowered = |units: i64| Change::LowerRequest { resource: name.into(), amount: units * unit };
                let kept = self
                    .works(made, lowered(0))
                    .then(|| greatest(0, amount / unit, |units| self.works(made, lowered(units))))?;
                Some(((kept * unit) as f64 / amount as f64, lowered(kept)))
            });
        options.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, change)| change)
    }

    /// Raises a limit to what the pool would use without it, so that the pod's replicas all fit.
    fn higher_limit(&self, made: &[Change], resource: String) -> Change {
        let pool = &self.snapshot.pools[self.pool];
        let plan =
            self.solve(&[made, &[Change::RaiseLimit { resource: resource.clone(), by: Resources::MAX }]].concat());
        let counted = plan.nodes.iter().filter(|node| node.pool == self.pool || limits::is_cap(&resource));
        let used: i64 =
            counted.map(|node| self.snapshot.pools[node.pool].catalog.charge(node.offering, &resource)).sum();
        let left = pool.headroom.iter().find(|(name, _)| *name == resource).map_or(0, |(_, left)| *left);
        Change::RaiseLimit { by: (used - left).max(1), resource }
    }
}

/// The greatest number in the range that passes a test which all smaller ones pass; `low` if none does.
fn greatest(mut low: i64, mut high: i64, passes: impl Fn(i64) -> bool) -> i64 {
    while low < high {
        let middle = high - (high - low) / 2;
        if passes(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
