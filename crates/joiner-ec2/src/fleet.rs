//! Launches instances as instant fleets, in two steps. `prepare` turns the engine's launch spec into a
//! [`FleetRequest`], with launch templates from `templates`. The engine stores that request, and `launch` sends it as
//! often as needed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use joiner_api::{Labels, Time};
use joiner_engine::cloud::{Cause, CloudReply, Instance};
use joiner_model::{CapacityType, OfferingKey, Reservation};
use serde::{Deserialize, Serialize};

use crate::Provider;
use crate::api::{AwsError, AwsResult, Fleet, Override};
use crate::errors::{failure, fleet_failures, invalid};
use crate::instances::{TOKEN_TAG, provider_id};
use crate::labels::labels;
use crate::launch_spec::LaunchSpec;
use crate::templates::{Variation, reservation};

/// EC2 allows one fleet this many launch templates.
const MAX_TEMPLATES: usize = 50;

/// All that a fleet request is built from, apart from its token and count. It is stored on claims, so that a later
/// process, or release, can repeat the request exactly.
#[derive(Serialize, Deserialize)]
pub(crate) struct FleetRequest {
    #[serde(rename = "market")]
    capacity_type: CapacityType,
    tags: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    context: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reservation: Option<Reservation>,
    /// Pairs of zone and subnet.
    subnets: Vec<(String, String)>,
    templates: Vec<TemplateGroup>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ranking: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct TemplateGroup {
    name: String,
    image: String,
    /// For each type, indices into the request's subnets.
    types: BTreeMap<String, Vec<usize>>,
}

impl FleetRequest {
    fn overrides(&self) -> Vec<(String, Vec<Override>)> {
        let of_type = |(name, subnets): (&String, &Vec<usize>)| -> Vec<Override> {
            subnets
                .iter()
                .filter_map(|index| {
                    Some(Override { instance_type: name.clone(), subnet: self.subnets.get(*index)?.1.clone() })
                })
                .collect()
        };
        self.templates
            .iter()
            .map(|group| (group.name.clone(), group.types.iter().flat_map(of_type).collect()))
            .collect()
    }

    fn offering_key(&self, choice: &Override) -> Option<OfferingKey> {
        let (zone, _) = self.subnets.iter().find(|(_, subnet)| *subnet == choice.subnet)?;
        let reservation = self.reservation.as_ref().map(|reservation| reservation.id.clone());
        Some(OfferingKey {
            instance_type: choice.instance_type.clone(),
            zone: zone.clone(),
            capacity_type: self.capacity_type,
            reservation,
        })
    }

    fn fleet(&self, token: &str, count: usize) -> Fleet {
        Fleet {
            token: token.into(),
            count,
            capacity_type: self.capacity_type,
            reservation: self.reservation.clone(),
            overrides: self.overrides(),
            ranking: self.ranking.clone(),
            tags: self.tags.clone().into_iter().chain([(TOKEN_TAG.into(), token.into())]).collect(),
            context: self.context.clone(),
        }
    }
}

fn is_template_missing(error: &AwsError) -> bool {
    failure(&error.code, "", None, None).cause == Cause::Stale
}

impl Provider {
    pub(crate) async fn prepare(&self, launch_spec: &LaunchSpec, now: Time) -> AwsResult<FleetRequest> {
        let region = self.known_region(now).await?;
        let class = &launch_spec.class;
        let mut subnets: Vec<(String, String)> = Vec::new();
        for subnet in &class.status.subnets {
            if subnets.iter().all(|(zone, _)| *zone != subnet.zone) {
                subnets.push((subnet.zone.clone(), subnet.id.clone()));
            }
        }
        let mut groups: BTreeMap<Variation, BTreeMap<String, Vec<usize>>> = BTreeMap::new();
        let mut variations: BTreeMap<&str, Variation> = BTreeMap::new();
        for offering in &launch_spec.machines {
            let Some(facts) = region.types.iter().find(|facts| facts.name == offering.instance_type) else { continue };
            let Some(image) = class.status.image_for(&labels(facts, class.spec.family(), &region.region)) else {
                continue;
            };
            let Some(subnet) = subnets.iter().position(|(zone, _)| *zone == offering.zone) else { continue };
            let key = match variations.entry(&facts.name) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.variation(facts, launch_spec, &image.id)?),
            }
            .clone();
            if groups.len() < MAX_TEMPLATES || groups.contains_key(&key) {
                groups.entry(key).or_default().entry(facts.name.clone()).or_default().push(subnet);
            }
        }
        let capacity_type = launch_spec
            .machines
            .first()
            .filter(|_| !groups.is_empty())
            .ok_or_else(|| invalid("CreateFleet", "no type has both an image and a subnet"))?
            .capacity_type;
        let names =
            futures::future::try_join_all(groups.keys().map(|key| self.ensure_template(launch_spec, key, now))).await?;
        let templates = names
            .into_iter()
            .zip(groups)
            .map(|(name, (variation, types))| TemplateGroup { name, image: variation.image.into(), types })
            .collect();
        let context = class.spec.context.clone().filter(|_| !launch_spec.min_values_relaxed);
        let mut ranking: Vec<String> = Vec::new();
        if launch_spec.is_ranked {
            for offering in &launch_spec.machines {
                if !ranking.contains(&offering.instance_type) {
                    ranking.push(offering.instance_type.clone());
                }
            }
        }
        Ok(FleetRequest {
            ranking,
            capacity_type,
            tags: self.launch_tags(launch_spec),
            context,
            reservation: reservation(launch_spec),
            subnets,
            templates,
        })
    }

    /// Sends dry runs of both actions that authorise a launch: CreateFleet and RunInstances.
    pub(crate) async fn dry_run_launch(&self, launch_spec: &LaunchSpec, now: Time) -> AwsResult<()> {
        let request = self.prepare(launch_spec, now).await?;
        let outcome = self.aws.dry_run_fleet(&request.fleet(&format!("joiner-dry-run-{}", now.0), 1)).await;
        if outcome.as_ref().is_err_and(is_template_missing) {
            self.templates.forget_all().await;
        }
        outcome?;
        self.probe(launch_spec, now).await
    }

    pub(crate) async fn probe(&self, launch_spec: &LaunchSpec, now: Time) -> AwsResult<()> {
        let request = self.prepare(launch_spec, now).await?;
        let overrides = request.overrides();
        let first = overrides.first().and_then(|(template, choices)| Some((template, choices.first()?)));
        let (template, choice) = first.ok_or_else(|| invalid("RunInstances", "there is no type to try"))?;
        self.aws.dry_run(template, choice, &request.tags).await
    }

    pub(crate) async fn launch(&self, token: String, request: &str, count: usize) -> AwsResult<CloudReply> {
        let request: FleetRequest = serde_json::from_str(request)
            .map_err(|error| invalid("CreateFleet", format!("the stored request cannot be read: {error}")))?;
        let reply = self.aws.create_fleet(&request.fleet(&token, count)).await;
        if reply.as_ref().is_err_and(is_template_missing) {
            self.templates.forget_all().await;
        }
        let reply = reply?;
        let instance = |(id, choice): &(String, Override)| {
            let offering = request.offering_key(choice)?;
            let image =
                request.templates.iter().find(|group| group.types.contains_key(&choice.instance_type))?.image.clone();
            let subnet = choice.subnet.clone();
            let token = Some(token.clone());
            Some(Instance {
                provider_id: provider_id(&offering.zone, id),
                machine: offering,
                image,
                subnet,
                attachments: Vec::new(),
                token,
                launched: None,
                is_live: true,
                late_labels: Labels::new(),
            })
        };
        let Some(instances) = reply.instances.iter().map(instance).collect() else {
            // The instances exist, and this code makes the engine look for them by their token's tag.
            return Err(AwsError {
                code: "IdempotentParameterMismatch".into(),
                ..invalid("CreateFleet", "the reply does not say where it launched")
            });
        };
        let failures = fleet_failures(&reply, |choice| request.offering_key(choice));
        if failures.iter().any(|failure| failure.cause == Cause::Stale) {
            self.templates.forget_all().await;
        }
        Ok(CloudReply::Launched { instances, failures })
    }
}
