//! From manifests to the engine's view of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use clap::Args;
use joiner_api::{Ec2NodeClass, NodeClaim, Time, keys};
use joiner_ec2::{Findings, Overheads, Region};
use joiner_engine::{Preview, Settings};
use joiner_model::{Catalog, Key, Manifests, Node, Object};
use joiner_runtime::flags::PolicyFlags;

use crate::catalogs::{CatalogFlag, Prices};
use crate::input::Inputs;

/// What the answers depend on that is in no object.
#[derive(Args)]
pub struct SceneFlags {
    #[command(flatten)]
    pub catalog: CatalogFlag,
    #[command(flatten)]
    policies: PolicyFlags,
    /// As with the feature gate SpotToSpotConsolidation
    #[arg(long)]
    spot_to_spot: bool,
}

impl SceneFlags {
    pub fn settings(&self) -> Settings {
        Settings { solver: self.policies.options(), spot_to_spot: self.spot_to_spot, ..Settings::default() }
    }

    pub fn stage(&self, inputs: &Inputs) -> anyhow::Result<(Preview, Prices)> {
        let (manifests, now) = (&inputs.manifests, inputs.now);
        let (region, prices) = self.catalog.load(&manifests.classes, manifests.nodes.iter())?;
        let (mut classes, mut nodes, mut claims) =
            (manifests.classes.clone(), manifests.nodes.clone(), manifests.claims.clone());
        if !inputs.is_whole {
            let known: BTreeSet<&String> = manifests.classes.iter().map(|class| &class.metadata.name).collect();
            let wanted: BTreeSet<&String> = manifests.pools.iter().map(|pool| &pool.class_ref().name).collect();
            classes.extend(wanted.difference(&known).map(|name| Ec2NodeClass::plain(name)));
            if claims.is_empty() {
                claims.extend(nodes.iter_mut().filter_map(|node| claim_for(Arc::make_mut(node), manifests)));
            }
        }
        if let Some(before) = &inputs.before {
            crate::drift::mark(&mut claims, before, manifests, now);
        }
        let others = manifests.others.iter().map(|(_, key, object, _)| (key.clone(), object.clone()));
        let whole = (classes.into_iter().map(|class| Object::Class(class.into())))
            .chain(manifests.pools.iter().map(|pool| Object::Pool(pool.clone().into())))
            .chain(nodes.into_iter().map(Object::Node))
            .chain(claims.into_iter().map(Object::Claim))
            .filter_map(|object| Some((Key::from(object.metadata()?), object)));
        let pods = manifests.reconciled_pods().into_iter().map(|pod| (pod.key.clone(), Object::Pod(pod)));
        let objects = others.chain(whole).chain(pods);
        Ok((Preview::new(self.settings(), now, objects, |class| catalog(&region, class)), prices))
    }
}

/// The class's status, where it has one, says which zones and architectures it can launch in.
pub fn catalog(region: &Region, class: &Ec2NodeClass) -> Arc<Catalog> {
    let status = &class.status;
    let findings = (!status.subnets.is_empty() && !status.amis.is_empty()).then_some(Findings { status, group: None });
    joiner_ec2::catalog(region, &class.spec, findings, Overheads::default()).into()
}

/// The claim that a pool's node must have had, in an export without claims.
fn claim_for(node: &mut Node, manifests: &Manifests) -> Option<Arc<NodeClaim>> {
    let (name, mut claim) = (node.metadata.label(keys::POOL)?, NodeClaim::default());
    let pool = manifests.pools.iter().find(|pool| pool.metadata.name == name).or(manifests.pools.first())?;
    if node.provider_id.is_empty() {
        node.provider_id.clone_from(&node.metadata.name);
    }
    (claim.metadata, claim.spec.node_class_ref) = (node.metadata.clone(), pool.class_ref().clone());
    (claim.status.node_name, claim.status.provider_id) = (node.metadata.name.clone(), node.provider_id.clone());
    for kind in ["Launched", "Registered", "Initialized"] {
        claim.status.conditions.set_true(&claim.metadata, Time::default(), kind);
    }
    Some(claim.into())
}
