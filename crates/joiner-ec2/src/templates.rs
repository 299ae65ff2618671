//! Creates and deletes launch templates, and owns the record of which ones exist. A template is named after its
//! contents, so `fleet` can ask for the same one any number of times.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_api::nodeclass::{BlockDeviceMapping, ClassSpec, NetworkInterface};
use joiner_api::{Ec2NodeClass, Labels, Quantity, Time, keys};
use joiner_model::{CapacityType, Reservation};

use crate::api::{AwsResult, Disk, Interface, LaunchTemplate, tag_filter};
use crate::cache::{Cache, digest};
use crate::errors::{ignore_codes, invalid};
use crate::expressions::KubeletExpressions;
use crate::launch_spec::LaunchSpec;
use crate::user_data::{self, Bootstrap, Sizing};
use crate::{Provider, TypeFacts, capacity, family};

const DELETE_UNUSED_AFTER: Duration = Duration::from_hours(1);
const SWEEP_INTERVAL: Duration = Duration::from_mins(30);

#[derive(Default)]
pub struct TemplateCache {
    /// The names of the templates that exist and were used lately.
    in_use: Cache<()>,
    /// The UIDs of the classes whose old templates were removed lately.
    swept_classes: Cache<()>,
}

impl TemplateCache {
    /// Makes the next launches create their templates again, since some may be gone.
    pub async fn forget_all(&self) {
        self.in_use.clear().await;
    }

    /// Forgets every template, and returns their names.
    pub async fn take_names(&self) -> Vec<String> {
        self.in_use.take_keys().await
    }
}

/// What the instance types of one launch may differ in. Each needs a template of its own.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variation<'a> {
    pub image: &'a str,
    pub sizing: Sizing,
    pub efas: i64,
}

fn disks(spec: &ClassSpec) -> Vec<Disk> {
    let size = |mapping: &BlockDeviceMapping| {
        let bytes = Quantity::parse(mapping.ebs.as_ref()?.volume_size.as_ref()?)?.units();
        i32::try_from(bytes.unsigned_abs().div_ceil(1 << 30)).ok()
    };
    family::disks(spec).into_iter().map(|mapping| Disk { gibibytes: size(&mapping), mapping }).collect()
}

fn interfaces(spec: &ClassSpec, efas: i64) -> Vec<Interface> {
    let listed = |each: &NetworkInterface| Interface {
        card: Some(each.network_card_index),
        device: each.device_index,
        kind: Some(each.interface_type.clone()),
    };
    match spec.interfaces() {
        [] if efas == 0 => vec![Interface { card: None, device: 0, kind: None }],
        [] => (0..efas as i32)
            .map(|card| Interface { card: Some(card), device: card.min(1), kind: Some("efa".into()) })
            .collect(),
        own => own.iter().map(listed).collect(),
    }
}

pub fn reservation(launch_spec: &LaunchSpec) -> Option<Reservation> {
    let id = launch_spec.machines.first()?.reservation.as_ref()?;
    launch_spec.class.status.capacity_reservations.iter().find(|each| each.id == *id).map(capacity::reservation)
}

impl Provider {
    pub(crate) fn launch_tags(&self, launch_spec: &LaunchSpec) -> Labels {
        self.tags(&launch_spec.class, (keys::POOL, launch_spec.labels.get(keys::POOL).map_or("", String::as_str)))
    }

    pub(crate) fn variation<'a>(
        &self,
        facts: &TypeFacts,
        launch_spec: &LaunchSpec,
        image: &'a str,
    ) -> AwsResult<Variation<'a>> {
        let (spec, overheads) = (&launch_spec.class.spec, self.settings.overheads);
        let kubelet = KubeletExpressions::compile(spec.common_kubelet())
            .and_then(|expressions| capacity::kubelet_for(facts, spec, &expressions, overheads))
            .map_err(|problem| invalid("CreateLaunchTemplate", problem.message))?;
        let predicted = || capacity::predict_with(facts, spec, &kubelet, overheads).capacity.pods;
        let max_pods = kubelet.max_pods_count().map_or_else(predicted, i64::from);
        Ok(Variation {
            image,
            sizing: Sizing { max_pods, kube_reserved: kubelet.kube_reserved, system_reserved: kubelet.system_reserved },
            efas: facts.efas * launch_spec.devices.get(keys::EFA),
        })
    }

    pub(crate) async fn user_data(
        &self,
        launch_spec: &LaunchSpec,
        variation: &Variation<'_>,
        now: Time,
    ) -> AwsResult<String> {
        let spec = &launch_spec.class.spec;
        let images = &launch_spec.class.status.amis;
        let cluster = self.cluster_for(spec, now).await?;
        let dns = self.cluster.dns().await;
        let node = Bootstrap {
            cluster_name: &self.settings.cluster_name,
            endpoint: &cluster.endpoint,
            ca_bundle: &self.settings.ca_bundle,
            service_cidr: &cluster.service_cidr,
            dns: dns.as_deref(),
            labels: &launch_spec.labels,
            taints: &launch_spec.taints,
            sizing: &variation.sizing,
            image_name: images.iter().find(|image| image.id == variation.image).map_or("", |image| &image.name),
        };
        user_data::render(spec, &node).map_err(|message| invalid("CreateLaunchTemplate", message))
    }

    /// Creates the template unless it is known to exist, and returns its name.
    pub(crate) async fn ensure_template(
        &self,
        launch_spec: &LaunchSpec,
        variation: &Variation<'_>,
        now: Time,
    ) -> AwsResult<String> {
        let Ec2NodeClass { spec, status, .. } = &launch_spec.class;
        let group = self.last_resolved(&launch_spec.class, now).await.placement_group;
        if spec.placement_group_selector.is_some() && group.is_none() {
            return Err(invalid("CreateLaunchTemplate", "the placement group has not been found"));
        }
        let mut template = LaunchTemplate {
            name: String::new(),
            image: variation.image.into(),
            user_data: BASE64_STANDARD.encode(self.user_data(launch_spec, variation, now).await?),
            instance_profile: status.instance_profile.clone(),
            security_groups: status.security_groups.iter().map(|group| group.id.clone()).collect(),
            disks: disks(spec),
            metadata_options: spec.metadata_options.clone(),
            omits_metadata_ipv6: self.settings.region.starts_with("us-iso"),
            detailed_monitoring: spec.detailed_monitoring.unwrap_or(false),
            public_address: spec.associate_public_ip_address,
            prefix_count: spec.ip_prefix_count,
            is_ipv6: self.cluster.is_ipv6().await,
            connection_tracking: spec.connection_tracking.clone(),
            interfaces: interfaces(spec, variation.efas),
            nested_virtualization: spec.cpu_options.as_ref().and_then(|options| options.nested_virtualization.clone()),
            has_enclaves: spec.has_enclaves() || launch_spec.devices.get(keys::ENCLAVE_SLOTS) > 0,
            tenancy: launch_spec.labels.get(keys::TENANCY).map_or("default", String::as_str).into(),
            placement_group: group.map(|group| group.id),
            partition: launch_spec.labels.get(keys::PARTITION).and_then(|number| number.parse().ok()),
            shuns_reservations: !self.settings.ignores_reservations,
            reservation: reservation(launch_spec),
            is_spot: launch_spec.machines.first().is_some_and(|offering| offering.capacity_type == CapacityType::Spot),
            tags: self.launch_tags(launch_spec),
        };
        template.name = format!("karpenter.k8s.aws/{}", digest(&template));
        if self.templates.in_use.get(&template.name, now).await.is_none() {
            ignore_codes(
                &["InvalidLaunchTemplateName.AlreadyExistsException"],
                self.aws.create_template(&template).await,
            )?;
        }
        self.templates.in_use.put(&template.name, (), now, DELETE_UNUSED_AFTER).await;
        Ok(template.name)
    }

    /// Removes the class's templates that have not been used for an hour, so that an account's quota is never reached.
    pub(crate) async fn sweep_templates(&self, class: &Ec2NodeClass, now: Time) {
        if !self.settings.is_read_only && self.templates.swept_classes.get(&class.metadata.uid, now).await.is_none() {
            self.templates.swept_classes.put(&class.metadata.uid, (), now, SWEEP_INTERVAL).await;
            if let Err(error) = self.delete_templates(class, Some(now - DELETE_UNUSED_AFTER), now).await {
                tracing::error!(%error, "could not remove old launch templates");
            }
        }
    }

    /// Deletes the class's templates. With `created_before`, it spares those that are newer or in use.
    pub(crate) async fn delete_templates(
        &self,
        class: &Ec2NodeClass,
        created_before: Option<Time>,
        now: Time,
    ) -> AwsResult<()> {
        for (name, created) in
            self.aws.templates(&[self.cluster_filter(), tag_filter(keys::CLASS, &class.metadata.name)]).await?
        {
            let is_in_use = self.templates.in_use.get(&name, now).await.is_some();
            if created_before.is_none_or(|limit| created < limit && !is_in_use) {
                ignore_codes(&["InvalidLaunchTemplateName.NotFoundException"], self.aws.delete_template(&name).await)?;
            }
        }
        if created_before.is_none() {
            self.templates.forget_all().await;
        }
        Ok(())
    }
}
