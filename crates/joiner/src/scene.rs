//! Builds the engine's `Preview` from what `input` has read and the prices of `catalogs`. `plan`, `explain` and
//! `status` put their questions to it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use clap::Args;
use joiner_api::aws::AWS;
use joiner_api::{Ec2NodeClass, Meta, NodeClaim, Time, keys};
use joiner_ec2::{AwsGates, Findings, Overheads, Region};
use joiner_engine::{Preview, Settings};
use joiner_manifests::Manifests;
use joiner_model::{Catalog, Features, Key, Kind, Node, Object};
use joiner_runtime::flags::{GATES, Gates, PolicyFlags, Switch};

use crate::catalogs::{CatalogFlag, Prices};
use crate::input::{InputFlags, Inputs};

/// What the answers depend on that is in no object.
#[derive(Args)]
pub struct SceneFlags {
    #[command(flatten)]
    pub catalog: CatalogFlag,
    #[command(flatten)]
    pub input: InputFlags,
    #[command(flatten)]
    policies: PolicyFlags,
    /// The gates that are particular to AWS [default: all on but RebootForRepair]
    #[arg(long, env, default_value = "", hide_default_value = true)]
    aws_feature_gates: Gates,
    /// As with the feature gate SpotToSpotConsolidation
    #[arg(long)]
    spot_to_spot: bool,
    /// Refuse pods with resource claims [default: true unless there is a DeviceClass]
    #[arg(long, switch = None)]
    ignore_dra_requests: Option<bool>,
}

impl SceneFlags {
    /// Whoever wrote a feature's objects is taken to have its gate on.
    pub fn settings(&self, has_device_class: bool) -> Settings {
        let devices = self.ignore_dra_requests.map_or(has_device_class, |ignores| !ignores);
        let settings = self.policies.settings(Features { devices, ..Features::ALL }, &AWS);
        Settings { spot_to_spot: self.spot_to_spot || settings.spot_to_spot, ..settings }
    }

    pub fn aws_gates(&self) -> AwsGates {
        AwsGates::FOR_OBJECTS.with(|gate| self.aws_feature_gates.get(gate))
    }

    /// Refuses a class of the user's own that the controller would find unfit. A cluster's has a status that says so.
    pub fn check_classes(&self, manifests: &Manifests, region: &Region) -> anyhow::Result<()> {
        let is_stored =
            |meta: &Meta| meta.creation_timestamp.is_some() || meta.annotation(crate::drift::DIGEST).is_some();
        for class in manifests.classes.iter().filter(|class| !is_stored(&class.metadata)) {
            if let Some(unfit) = joiner_ec2::check_settings(class, region, Overheads::default(), self.aws_gates()) {
                anyhow::bail!("EC2NodeClass {}: {}", class.metadata.name, unfit.message);
            }
        }
        Ok(())
    }

    pub fn settings_for(&self, manifests: &Manifests) -> anyhow::Result<Settings> {
        check_gates("--feature-gates", &self.policies.feature_gates, &GATES)?;
        check_gates("--aws-feature-gates", &self.aws_feature_gates, AWS.gates)?;
        let settings = self.settings(manifests.others.iter().any(|(kind, ..)| *kind == Kind::DeviceClass));
        let classes = manifests.classes.iter();
        let hash_versions = classes.filter_map(|class| class.metadata.annotation(AWS.class.hash_version_annotation));
        let version = self.policies.karpenter_version.or(AWS.class.karpenter_version(hash_versions));
        Ok(Settings { karpenter_version: version.unwrap_or(settings.karpenter_version), ..settings })
    }

    pub fn scene(&self, manifests: &Manifests) -> anyhow::Result<Scene> {
        let (region, prices) = self.catalog.load(&manifests.pools, &manifests.classes, manifests.nodes.iter())?;
        self.check_classes(manifests, &region)?;
        let (settings, gates) = (self.settings_for(manifests)?, self.aws_gates());
        Ok(Scene { region, prices, settings, gates, catalogs: RefCell::default() })
    }
}

/// The prices and settings under which questions are asked.
pub struct Scene {
    pub region: Region,
    pub prices: Prices,
    pub settings: Settings,
    pub gates: AwsGates,
    /// The catalogue of each class so far, since one question may need many previews.
    catalogs: RefCell<Vec<(Ec2NodeClass, Arc<Catalog>)>>,
}

impl Scene {
    fn catalog(&self, class: Ec2NodeClass) -> Arc<Catalog> {
        let mut known = self.catalogs.borrow_mut();
        if let Some((_, found)) = known.iter().find(|(other, _)| *other == class) {
            return found.clone();
        }
        let made = catalog(&self.region, &class, self.gates);
        known.push((class, made.clone()));
        made
    }

    pub fn preview(&self, inputs: &Inputs) -> anyhow::Result<Preview> {
        let manifests = &inputs.manifests;
        let now = inputs.now;
        let mut classes = manifests.classes.clone();
        let mut nodes = manifests.nodes.clone();
        let mut claims = manifests.claims.clone();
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
        let classes: Result<Vec<_>, String> =
            classes.iter().map(|class| (AWS.class.read)(&serde_json::json!(class))).collect();
        let whole = (classes.map_err(anyhow::Error::msg)?.into_iter().map(|class| Object::Class(class.into())))
            .chain(manifests.pools.iter().map(|pool| Object::Pool(pool.clone().into())))
            .chain(nodes.into_iter().map(Object::Node))
            .chain(claims.into_iter().map(Object::Claim))
            .filter_map(|object| Some((Key::from(object.metadata()?), object)));
        let pods = manifests.reconciled_pods().into_iter().map(|pod| (pod.key.clone(), Object::Pod(pod)));
        let objects = others.chain(whole).chain(pods);
        Ok(Preview::new(self.settings.clone(), now, objects, |class| Some(self.catalog(class.to_typed().ok()?))))
    }
}

/// Refuses a misspelt gate. Any other may be a newer Karpenter's.
fn check_gates(flag: &str, gates: &Gates, known: &[&str]) -> anyhow::Result<()> {
    for (gate, nearest) in gates.unknown(known) {
        match nearest {
            Some(nearest) => anyhow::bail!("{flag}: there is no gate {gate}; did you mean {nearest}?"),
            None => crate::output::note(&format!("{flag}: the gate {gate} is unknown, and has no effect")),
        }
    }
    Ok(())
}

/// Gives buffers their units. Returns a note for each setting, overlay or buffer that has no effect.
pub fn fill_buffers(preview: &mut Preview, manifests: &Manifests) -> Vec<String> {
    // In a snapshot only its pods show what a workload is like.
    let has_buffers = !preview.cluster().buffers().is_empty();
    let workloads = if has_buffers { manifests.clone().without_nodes().workloads } else { Vec::new() };
    let templates: Vec<_> = workloads
        .into_iter()
        .map(|each| {
            (each.template.key.clone(), Arc::new(joiner_model::PodTemplate::of_admitted(each.template, each.replicas)))
        })
        .collect();
    [preview.problems(), preview.resolve_buffers(&templates)].concat().into_iter().map(|note| note + ".").collect()
}

/// The class's status, where it has one, says which zones and architectures it can launch in.
pub fn catalog(region: &Region, class: &Ec2NodeClass, gates: AwsGates) -> Arc<Catalog> {
    let status = &class.status;
    let findings = (!status.subnets.is_empty() && !status.amis.is_empty()).then_some(Findings { status, group: None });
    let mut catalog = joiner_ec2::catalog(region, &class.spec, findings, Overheads::default());
    joiner_ec2::add_devices(&mut catalog, &region.types, class, gates);
    catalog.into()
}

/// The claim that a pool's node must have had, in an export without claims.
pub fn claim_for(node: &mut Node, manifests: &Manifests) -> Option<Arc<NodeClaim>> {
    let name = node.metadata.label(keys::POOL)?;
    let pool = manifests.pools.iter().find(|pool| pool.metadata.name == name).or(manifests.pools.first())?;
    if node.provider_id.is_empty() {
        node.provider_id.clone_from(&node.metadata.name);
    }
    let mut claim = NodeClaim { metadata: node.metadata.clone(), ..NodeClaim::default() };
    claim.spec.node_class_ref = pool.class_ref().clone();
    claim.status.node_name = node.metadata.name.clone();
    claim.status.provider_id = node.provider_id.clone();
    for kind in ["Launched", "Registered", "Initialized"] {
        claim.status.conditions.set_true(&claim.metadata, Time::default(), kind);
    }
    Some(claim.into())
}
