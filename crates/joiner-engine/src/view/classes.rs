//! Says whether a node class can launch, and which catalogue applies. It joins the class's object with what
//! `state::supply` knows of it.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::{KarpenterVersion, NodeClaim, NodeClass, NodePool, ProviderInfo, Status};
use joiner_model::{Catalog, Key, Kind};

use crate::cloud::Resolved;
use crate::names;
use crate::objects::claims::class_name;
use crate::objects::pools::DriftHash;
use crate::state::supply::classes::ClassState;
use crate::view::View;

/// A class moves to this version if Joiner cannot reproduce the hash that it has. Its claims then get the new hash, and none
/// drifts.
const OWN_HASH_VERSION: &str = "joiner-v1";

/// Whether another controller has given the class, as it is now, a hash other than Joiner's.
fn has_alien_hash(class: &NodeClass, own: DriftHash) -> bool {
    let meta = &class.metadata;
    let stored = meta.annotation(own.key);
    let is_edited =
        class.status.conditions.get("Ready").is_some_and(|ready| ready.observed_generation < meta.generation);
    stored != Some(own.value) && stored != meta.annotation(names::TEMPLATE_HASH) && !is_edited
}

/// A class that can launch.
pub struct UsableClass<'a> {
    pub class: &'a Arc<NodeClass>,
    pub resolved: &'a Resolved,
    /// The class's catalogue, with its corrections and without any pool's overlays.
    pub catalog: &'a Arc<Catalog>,
    state: &'a ClassState,
}

impl UsableClass<'_> {
    pub fn free_addresses(&self, subnet: &str) -> i64 {
        self.state.free_addresses(subnet)
    }

    /// The free addresses of the zone's best subnet. A cloud that lists no subnets never runs out.
    pub fn addresses_in(&self, zone: &str) -> i64 {
        if self.resolved.subnets.is_empty() {
            return i64::MAX;
        }
        let subnets = self.resolved.subnets.iter().filter(|subnet| subnet.zone == zone);
        subnets.map(|subnet| self.free_addresses(&subnet.id)).max().unwrap_or(0)
    }
}

/// Why a class cannot launch.
pub struct UnusableClass {
    pub reason: &'static str,
    pub message: String,
    /// Whether it is only that the cloud's answer is not in yet.
    pub is_pending: bool,
}

impl<'a> View<'a> {
    pub fn provider(&self) -> &'static ProviderInfo {
        self.settings.provider
    }

    pub fn class_kind(&self) -> Kind {
        Kind::NodeClass(self.provider())
    }

    pub fn usable_class(&self, name: &str) -> Result<UsableClass<'a>, UnusableClass> {
        let unusable = |reason, what: &str| UnusableClass {
            reason,
            message: format!("{} {name} {what}", self.class_kind()),
            is_pending: false,
        };
        let Some(class) = self.cluster.classes().get(name) else {
            return Err(unusable("NodeClassNotFound", "does not exist"));
        };
        if class.metadata.is_deleting() {
            return Err(unusable("NodeClassTerminating", "is being deleted"));
        }
        let state = self.supply.class(name).filter(|state| state.uid() == class.metadata.uid);
        let current = state.and_then(|state| {
            let resolved = state.resolved_for(class.metadata.generation)?;
            Some(UsableClass { class, resolved, catalog: state.catalog()?, state })
        });
        // Nothing is launched before the finalizer protects what the launch depends on.
        let is_protected = class.metadata.has_finalizer(self.provider().class.finalizer) || self.settings.is_shadow;
        let Some(usable) = current.filter(|_| is_protected) else {
            let cause = state.and_then(ClassState::error).map_or(String::new(), |error| format!(": {error}"));
            let pending = unusable("NodeClassReadinessUnknown", &format!("is not resolved yet{cause}"));
            return Err(UnusableClass { is_pending: true, ..pending });
        };
        // Other tools go by the stored status, so a class that has recovered launches only once that says so.
        let stored = class.status.conditions.get("Ready").filter(|ready| ready.status == Status::False);
        let failure = usable.resolved.checks.iter().find_map(|(_, failure)| failure.as_ref());
        match failure.map(|(_, message)| message).or(stored.map(|ready| &ready.message)) {
            Some(message) => Err(unusable("UnhealthyDependents", &format!("is not ready: {message}"))),
            None => Ok(usable),
        }
    }

    /// The hash by which the class's nodes drift. It stays at the version that the class has, so that a switch in either
    /// direction drifts no node.
    pub fn class_hash<'r>(&self, class: &NodeClass, resolved: &'r Resolved) -> DriftHash<'r> {
        let kind = &self.provider().class;
        let usual = DriftHash::of_class(self.provider(), kind.hash_version, &resolved.hash);
        let Some(newer_version) = kind.newer_hash_version else { return usual };
        let newer = |version| DriftHash::of_class(self.provider(), version, &resolved.newer_hash);
        match class.metadata.annotation(kind.hash_version_annotation) {
            Some(stored) if stored == kind.hash_version => usual,
            Some(stored) if stored == newer_version && !has_alien_hash(class, newer(newer_version)) => {
                newer(newer_version)
            }
            Some(OWN_HASH_VERSION) => newer(OWN_HASH_VERSION),
            _ if self.settings.karpenter_version == KarpenterVersion::V1_14 => usual,
            Some(_) => newer(OWN_HASH_VERSION),
            None => newer(newer_version),
        }
    }

    /// The pool's class, or why the pool launches nothing at all.
    pub fn class_for_launch(&self, pool: &NodePool) -> Result<UsableClass<'a>, String> {
        if pool.metadata.is_deleting() {
            return Err("it is being deleted".into());
        }
        if let Some(problem) = pool.problems().first() {
            return Err(problem.to_string());
        }
        self.usable_class(&pool.class_ref().name).map_err(|class| class.message)
    }

    /// The last catalogue of a class, even if the class cannot launch now.
    pub fn class_catalog(&self, class: &str) -> Option<&'a Arc<Catalog>> {
        self.supply.class(class)?.catalog()
    }

    /// The catalogue of the claim's class, with its pool's overlays.
    pub fn catalog_of(&self, claim: &NodeClaim) -> Option<&'a Arc<Catalog>> {
        let class = class_name(claim);
        let has_pools_class = || self.cluster.pool_of(claim).is_some_and(|pool| pool.class_ref().name == class);
        self.supply.overlays.catalog(claim.pool()).filter(|_| has_pools_class()).or_else(|| self.class_catalog(class))
    }

    /// Whether some class awaits its first answer, so that a pass now could pick a lesser pool.
    pub fn classes_are_loading(&self) -> bool {
        self.supply.classes().values().any(ClassState::is_loading)
    }

    /// Why the cloud cannot be used, if that is so for every class.
    pub fn cloud_problem(&self) -> Option<&'a str> {
        let first = self.supply.classes().values().next()?.error()?;
        self.supply.classes().values().all(|state| state.error().is_some()).then_some(first)
    }

    pub fn claims_of_class(&self, key: &Key) -> Vec<Arc<NodeClaim>> {
        self.cluster.claims().values().filter(|claim| claim.spec.node_class_ref.name == key.name()).cloned().collect()
    }

    pub fn pools_of_class(&self, key: &Key) -> Vec<Key> {
        self.cluster
            .pools()
            .iter()
            .filter(|(_, pool)| pool.class_ref().name == key.name())
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// The ID is empty if no class can launch in the zone.
    pub fn zone_id(&self, zone: &str) -> &'a str {
        let mut zones =
            self.supply.classes().values().filter_map(|state| state.resolved()).flat_map(|each| &each.catalog.zones);
        zones.find(|known| known.name == zone).map_or("", |known| &known.id)
    }

    /// Whether a zonal shift has closed the claim's zone.
    pub fn is_shifted(&self, claim: &NodeClaim) -> bool {
        let closed = &self.supply.closed_zones;
        let zone_id = || claim.metadata.label(self.provider().labels.zone_id?);
        !closed.is_empty() && zone_id().is_some_and(|id| closed.contains(id))
    }

    /// Takes out of `available` what the pool avoids, and the zones that are closed.
    pub fn remove_avoided(&self, pool: &str, class: &UsableClass, catalog: &Catalog, available: &mut FixedBitSet) {
        if let Some(state) = self.supply.pool(pool) {
            state.exclusions.apply(catalog, &class.resolved.subnets, available);
        }
        self.supply.closed_zones.remove_from(catalog, available);
    }
}
