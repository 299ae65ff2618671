//! Dry runs that tell a policy on instance sizes from one on families, and that show when a policy has gone.

use joiner_model::{Key, OfferingKey};

use crate::Engine;
use crate::agenda::{Task, seconds};
use crate::cloud::{Cause, CloudCall, LaunchSpec};

impl Engine {
    pub(super) fn probe_denials(&mut self) {
        let due: Vec<Key> = self
            .pools
            .iter()
            .filter(|(_, state)| state.exclusions.probe_basis.is_some() && !state.exclusions.is_probing)
            .map(|(key, _)| key.clone())
            .collect();
        for pool in due {
            let not_before = self.pool_state(pool.name()).exclusions.next_probe;
            if !self.is_due(not_before, Task::Launch) {
                continue;
            }
            let recheck = self.due_recheck(&pool);
            let is_recheck = recheck.is_some();
            let Some(needs) = recheck.or_else(|| self.next_probe(&pool, None)) else { continue };
            let machine = needs.machines[0].clone();
            self.pool_state(pool.name()).exclusions.is_probing = true;
            self.ask_cloud(CloudCall::Probe(Box::new(needs)), move |engine, result| {
                let (now, denied_for) = (engine.now, engine.settings.denied_for);
                let exclusions = &mut engine.pool_state(pool.name()).exclusions;
                // EC2 allows two of these a second.
                exclusions.next_probe = now + seconds(1) / 2;
                exclusions.is_probing = false;
                match (result.map_err(|error| error.failure.cause), exclusions.denials.get_mut(&machine.capacity_type))
                {
                    (Ok(_), Some(_)) if is_recheck => drop(exclusions.denials.remove(&machine.capacity_type)),
                    (Err(_), _) if is_recheck => {}
                    (Ok(_), Some(denials)) => denials.allow(&machine.instance_type),
                    (Err(Cause::TypeDenied), Some(denials)) => denials.deny(&machine.instance_type, now + denied_for),
                    (Err(Cause::Transient), _) => exclusions.next_probe = now + seconds(5),
                    _ => exclusions.probe_basis = None,
                }
                engine.exclusions_changed(pool.name());
                engine.provision_at_once();
            });
        }
    }

    fn due_recheck(&mut self, pool: &Key) -> Option<LaunchSpec> {
        let exclusions = &self.pools.get(pool)?.exclusions;
        let capacity_type = exclusions.probe_basis.as_ref()?.machines.first()?.capacity_type;
        let (denied, due) =
            (exclusions.denials.get(&capacity_type)?.first_denied()?.to_owned(), exclusions.rechecks.next());
        if !self.is_due(due, Task::Launch) {
            return None;
        }
        self.pools.get_mut(pool)?.exclusions.rechecks.note_recheck(self.now);
        self.next_probe(pool, Some(&denied))
    }

    /// A dry run of this type, or else of the one that would tell the most.
    fn next_probe(&self, pool: &Key, instance_type: Option<&str>) -> Option<LaunchSpec> {
        let exclusions = &self.pools.get(pool)?.exclusions;
        let basis = exclusions.probe_basis.as_ref()?;
        let (capacity_type, catalog) =
            (basis.machines.first()?.capacity_type, self.usable_class(&basis.class.metadata.name).ok()?.catalog);
        let mut offerings: Vec<usize> =
            catalog.meeting(&self.cluster.pools.get(pool)?.spec.template.spec.requirements).ones().collect();
        offerings.retain(|id| catalog.offerings[*id].capacity_type == capacity_type);
        offerings.dedup_by_key(|id| catalog.offerings[*id].instance_type);
        offerings.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
        let name = |id: &usize| catalog.instance_type(*id).name.as_str();
        let chosen =
            instance_type.or_else(|| exclusions.denials.get(&capacity_type)?.next_probe(offerings.iter().map(name)))?;
        let machine: OfferingKey = catalog.offering_key(*offerings.iter().find(|id| name(id) == chosen)?);
        Some(LaunchSpec { machines: vec![machine], ..basis.clone() })
    }
}
