//! Turns a step of a rollout into the record that follows from it.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, Time};

use super::facts::StagedPool;
use super::health::broken_workloads;
use super::steps::{Halt, Step};
use crate::objects::claims::{class_name, is_draft};
use crate::objects::rollout_record::{GoodRevision, Phase, Rollout, RolloutRecord, resume_value};
use crate::time::whole_seconds;

impl StagedPool<'_> {
    pub fn record_after(&self, step: &Step, record: &RolloutRecord, revision: &str) -> RolloutRecord {
        let mut next = record.clone();
        let before = next.rollout.take();
        // A rollout that has passed its stages leaves nothing to the next one.
        let before = before.filter(|before| before.phase != Phase::Finishing || *step == Step::Stay);
        next.rollout = match (step, before) {
            (Step::MarkGood | Step::Complete | Step::End, _) => None,
            (Step::Begin, before) => Some(self.begun(revision, before, record)),
            (Step::RollBack, before) => {
                Some(Rollout { phase: Phase::RollingBack, ..self.begun(revision, before, record) })
            }
            (step, before) => before.map(|rollout| self.advanced(step, rollout, revision)),
        };
        if matches!(step, Step::MarkGood | Step::Finish | Step::Complete) {
            let class = self.view.usable_class(&self.pool.class_ref().name).ok();
            let images = class.and_then(|class| class.resolved.image_choice.clone());
            next.last_good = Some(GoodRevision { revision: revision.into(), images });
        }
        // A value that was set before a halt must not resume it, and one that is set during a halt must not get lost.
        if *step != Step::FollowRevision && !resume_value(self.pool).is_empty() {
            next.resume = resume_value(self.pool).into();
        }
        next
    }

    /// What an unfinished rollout has learned still holds, and only it knows what was Ready before its nodes came.
    fn begun(&self, revision: &str, before: Option<Rollout>, record: &RolloutRecord) -> Rollout {
        let is_of_class = |claim: &&Arc<NodeClaim>| class_name(claim) == self.pool.class_ref().name && !is_draft(claim);
        let own = self.view.cluster.claims_in(&self.pool.metadata.name).filter(|claim| !is_draft(claim));
        let claims = own.chain(self.view.cluster.claims().values().filter(is_of_class));
        let pool_size = self.nodes.old.len() + self.nodes.current.len();
        let after = claims.map(|claim| claim.metadata.created()).max().unwrap_or_default();
        let (sound_until, broken, moved, mut suspects) = match before {
            Some(before) => (before.sound_until, before.broken, before.moved, before.suspects),
            None => {
                let sound_until = self.last_launch_of_earlier_image(record).unwrap_or(after);
                let broken = broken_workloads(&self.nodes.old_until(sound_until), self.view);
                (sound_until, broken, BTreeSet::new(), BTreeSet::new())
            }
        };
        suspects.retain(|name| self.nodes.old.iter().any(|claim| claim.metadata.name == *name));
        Rollout {
            revision: revision.into(),
            boot: self.view.boot_digest_of(self.pool),
            after,
            sound_until,
            pool_size,
            wave: 0,
            zone: None,
            phase: self.replacing(self.options.size_of(0, pool_size)),
            since: whole_seconds(self.view.now),
            broken,
            moved,
            suspects,
        }
    }

    /// Some old nodes may have the class's present images already, although no rollout has tried those. They are no measure
    /// for the new ones. Returns when the youngest old claim with another image was created.
    fn last_launch_of_earlier_image(&self, record: &RolloutRecord) -> Option<Time> {
        let class = self.view.usable_class(&self.pool.class_ref().name).ok()?.resolved;
        if record.last_good.as_ref().is_some_and(|good| good.images == class.image_choice) {
            return None;
        }
        let earlier = self.nodes.old.iter().filter(|claim| !class.images.contains(&claim.status.image_id));
        earlier.map(|claim| claim.metadata.created()).max()
    }

    fn replacing(&self, nodes: usize) -> Phase {
        Phase::Replacing { leaves: self.nodes.undeleted_old().count().saturating_sub(nodes) }
    }

    fn advanced(&self, step: &Step, mut rollout: Rollout, revision: &str) -> Rollout {
        match step {
            Step::FollowRevision => return Rollout { revision: revision.into(), ..rollout },
            Step::Halt(Halt { reason, message, suspects }) => {
                rollout.phase = Phase::Halted { reason: (*reason).into(), message: message.clone() };
                rollout.suspects.retain(|name| self.nodes.old.iter().any(|claim| claim.metadata.name == *name));
                rollout.suspects.extend(suspects.iter().cloned());
            }
            Step::Resume => {
                rollout.suspects.retain(|name| self.nodes.old.iter().any(|claim| claim.metadata.name == *name));
                rollout.broken = broken_workloads(&self.sound_nodes(&rollout), self.view);
                rollout.phase = Phase::Baking { is_zone_stuck: false };
            }
            Step::Bake { is_zone_stuck } => rollout.phase = Phase::Baking { is_zone_stuck: *is_zone_stuck },
            Step::Finish => rollout.phase = Phase::Finishing,
            Step::RepeatCanary => rollout.phase = self.replacing(1),
            Step::NextWave => {
                rollout.wave += 1;
                rollout.zone = self.next_zone(&rollout);
                rollout.phase = self.replacing(self.options.size_of(rollout.wave, rollout.pool_size));
                rollout.broken = broken_workloads(&self.sound_nodes(&rollout), self.view);
                if !self.nodes.old.iter().any(|claim| rollout.suspects.contains(&claim.metadata.name)) {
                    rollout.moved.clear();
                }
            }
            Step::Stay | Step::MarkGood | Step::Begin | Step::RollBack | Step::Complete | Step::End => return rollout,
        }
        Rollout { since: whole_seconds(self.view.now), ..rollout }
    }

    fn sound_nodes(&self, rollout: &Rollout) -> Vec<&Arc<NodeClaim>> {
        [self.nodes.sound_old_in(rollout), self.view.new_nodes(self.pool, &self.nodes, rollout)].concat()
    }

    /// A wave stays in the last one's zone until that is done or stuck, and then takes the next by name.
    fn next_zone(&self, rollout: &Rollout) -> Option<String> {
        let zones = Some(self.nodes.old_by_zone()).filter(|_| self.options.is_by_zone)?;
        let last = rollout.zone.as_deref().unwrap_or_default();
        let may_stay = rollout.phase != Phase::Baking { is_zone_stuck: true };
        let next = zones.keys().find(|zone| **zone > last || may_stay && **zone == last).or(zones.keys().next())?;
        Some(next.to_string()).filter(|zone| !zone.is_empty())
    }
}
