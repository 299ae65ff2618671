//! Records what the user had asked for, and what was wrong with the cloud and its nodes, at each moment of the run. The
//! ledger holds this history, so that a check can judge a request by what its sender could have seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{Labels, Meta, NodeOverlay, NodePool, Quantity, Time, keys};
use joiner_engine::names;
use joiner_model::limits::{CLUSTER_CPU, CLUSTER_NODES, CLUSTER_PRICE, microdollars};
use joiner_model::{Kind, Object};

use crate::world::World;
use crate::{CloudFaults, NodeFaults};

pub struct Config {
    since: Time,
    pools: Vec<Arc<NodePool>>,
    overlays: Vec<Arc<NodeOverlay>>,
    /// By the name that `joiner_model::limits` has for each, and in its unit.
    pub caps: BTreeMap<&'static str, i64>,
    node_cost: f64,
    pub min_priority: Option<i32>,
    pub is_paused: bool,
    pub cloud_faults: CloudFaults,
    pub node_faults: NodeFaults,
}

/// A cap that cannot be read keeps its last value, and allows nothing if it had none.
fn read_caps(system: &Meta, last: Option<&Config>) -> BTreeMap<&'static str, i64> {
    let mut caps = BTreeMap::new();
    for (key, cap) in
        [(names::MAX_NODES, CLUSTER_NODES), (names::MAX_CPU, CLUSTER_CPU), (names::MAX_BILL, CLUSTER_PRICE)]
    {
        let Some(text) = system.annotation(key) else { continue };
        let amount = match cap {
            CLUSTER_NODES => text.parse().ok(),
            CLUSTER_CPU => Quantity::parse(text).map(Quantity::milli),
            _ => text.parse().ok().map(microdollars),
        };
        caps.insert(cap, amount.or_else(|| last?.caps.get(cap).copied()).unwrap_or(0));
    }
    caps
}

impl Config {
    pub fn pool(&self, name: &str) -> Option<&NodePool> {
        self.pools.iter().map(Arc::as_ref).find(|pool| pool.metadata.name == name)
    }

    /// The least share of the pool's CPUs that must not be spot. It applies only where on-demand is allowed.
    pub fn min_on_demand(&self, pool: &str) -> Option<f64> {
        let pool = self.pool(pool)?;
        let percent: f64 = pool.metadata.annotation(names::MIN_ON_DEMAND)?.strip_suffix('%')?.parse().ok()?;
        let mut capacity_types =
            pool.spec.template.spec.requirements.iter().filter(|test| test.key == keys::CAPACITY_TYPE);
        (percent <= 100.0 && capacity_types.all(|test| test.admits(Some("on-demand")))).then_some(percent / 100.0)
    }

    /// The lowest and the highest price that the caps may count for a machine. They differ only where overlays meet.
    pub fn price_range(&self, list_price: f64, labels: &Labels) -> (f64, f64) {
        let applies = |overlay: &&Arc<NodeOverlay>| overlay.spec.requirements.iter().all(|test| test.matches(labels));
        let changes = self.overlays.iter().filter(applies).filter_map(|overlay| overlay.spec.price_change());
        let mut prices: Vec<f64> = changes.map(|change| change.apply(list_price)).collect();
        // Overlays that conflict may leave the list price standing.
        if prices.is_empty() || self.overlays.len() > 1 {
            prices.push(list_price);
        }
        prices.sort_by(f64::total_cmp);
        (prices[0] + self.node_cost, prices[prices.len() - 1] + self.node_cost)
    }
}

/// Each configuration of the run, oldest first. It is never empty once the world exists.
#[derive(Default)]
pub struct ConfigHistory(Vec<Config>);

impl ConfigHistory {
    pub fn record(&mut self, world: &World) {
        let system = match world.store.get(Kind::Namespace, &"kube-system".into()) {
            Some(Object::Namespace(meta)) => meta.clone(),
            _ => Arc::default(),
        };
        let mut overlays = Vec::new();
        for (_, object) in world.store.all(Kind::NodeOverlay) {
            if let Object::Overlay(overlay) = object
                && world.scenario.settings.features.overlays
            {
                overlays.push(overlay.clone());
            }
        }
        self.0.push(Config {
            since: world.store.now,
            pools: world.store.pools().cloned().collect(),
            overlays,
            caps: read_caps(&system, self.0.last()),
            node_cost: system.annotation(names::NODE_COST).and_then(|text| text.parse().ok()).unwrap_or(0.0),
            min_priority: system.annotation(names::MIN_PRIORITY).and_then(|text| text.parse().ok()),
            is_paused: system.label(names::PAUSED) == Some("true"),
            cloud_faults: world.aws.account().cloud_faults.clone(),
            node_faults: world.node_faults.clone(),
        });
    }

    pub fn current(&self) -> &Config {
        &self.0[self.0.len() - 1]
    }

    /// Whether an overlay that sets prices has been added, changed or removed since `moment`.
    pub fn have_prices_changed_since(&self, moment: Time) -> bool {
        let price_rules = |config: &Config| -> Vec<_> {
            let specs = config.overlays.iter().map(|overlay| &overlay.spec);
            specs.filter_map(|spec| Some((spec.price_change()?, spec.requirements.clone()))).collect()
        };
        self.since(moment).windows(2).any(|pair| price_rules(&pair[0]) != price_rules(&pair[1]))
    }

    /// Returns each configuration that has been in force at any time from `moment` until now.
    pub fn since(&self, moment: Time) -> &[Config] {
        let later = self.0.partition_point(|config| config.since <= moment);
        &self.0[later.saturating_sub(1)..]
    }
}
