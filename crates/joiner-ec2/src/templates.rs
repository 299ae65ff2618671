//! Launch templates, named after their contents.

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_api::nodeclass::{BlockDevice, BlockDeviceMapping, ClassSpec, Family};
use joiner_api::{Ec2NodeClass, Labels, Quantity, Time, keys};
use joiner_engine::cloud::LaunchNeeds;
use joiner_model::Market;

use crate::Provider;
use crate::api::{AwsResult, ClusterFacts, Disk, LaunchTemplate, tag_filter};
use crate::errors::{invalid, unless};
use crate::provider::{digest, hours};
use crate::user_data::{self, Bootstrap};

fn disks(spec: &ClassSpec) -> Vec<Disk> {
    let mut mappings = spec.block_device_mappings.clone().unwrap_or_default();
    if mappings.is_empty() && spec.family() != Family::Custom {
        let ebs = BlockDevice {
            encrypted: Some(true),
            volume_type: Some("gp3".into()),
            volume_size: Some("20Gi".into()),
            ..BlockDevice::default()
        };
        mappings.push(BlockDeviceMapping { device_name: Some("/dev/xvda".into()), ebs: Some(ebs), root_volume: false });
    }
    let size = |mapping: &BlockDeviceMapping| {
        let bytes = Quantity::parse(mapping.ebs.as_ref()?.volume_size.as_ref()?)?.units();
        i32::try_from(bytes.unsigned_abs().div_ceil(1 << 30)).ok()
    };
    mappings.into_iter().map(|mapping| Disk { gibibytes: size(&mapping), mapping }).collect()
}

impl Provider {
    pub(crate) fn launch_tags(&self, needs: &LaunchNeeds) -> Labels {
        self.tags(&needs.class, (keys::POOL, needs.labels.get(keys::POOL).map_or("", String::as_str)))
    }

    /// Returns its name.
    pub(crate) async fn ensure_template(
        &self,
        needs: &LaunchNeeds,
        market: Market,
        (image, max_pods): (&str, i64),
        now: Time,
    ) -> AwsResult<String> {
        let (spec, status, settings) = (&needs.class.spec, &needs.class.status, &self.settings);
        let cluster = if spec.family() == Family::Custom { ClusterFacts::default() } else { self.cluster(now).await? };
        let dns = self.control_plane.lock().await.dns.clone();
        let node = Bootstrap {
            cluster_name: &settings.cluster_name,
            endpoint: settings.cluster_endpoint.as_ref().unwrap_or(&cluster.endpoint),
            ca_bundle: &settings.ca_bundle,
            service_cidr: &cluster.service_cidr,
            dns: dns.as_deref(),
            labels: &needs.labels,
            taints: &needs.taints,
            max_pods,
        };
        let mut template = LaunchTemplate {
            name: String::new(),
            image: image.into(),
            user_data: BASE64_STANDARD
                .encode(user_data::render(spec, &node).map_err(|message| invalid("CreateLaunchTemplate", message))?),
            instance_profile: status.instance_profile.clone(),
            security_groups: status.security_groups.iter().map(|group| group.id.clone()).collect(),
            disks: disks(spec),
            metadata_options: spec.metadata_options.clone(),
            detailed_monitoring: spec.detailed_monitoring.unwrap_or(false),
            public_address: spec.associate_public_ip_address,
            prefix_count: spec.ip_prefix_count,
            is_ipv6: dns.is_some_and(|address| address.contains(':')),
            connection_tracking: spec.connection_tracking.clone(),
            is_spot: market == Market::Spot,
            tags: self.launch_tags(needs),
        };
        template.name = format!("karpenter.k8s.aws/{}", digest(&template));
        if self.templates.get(&template.name, now).await.is_none() {
            unless(&["InvalidLaunchTemplateName.AlreadyExistsException"], self.aws.create_template(&template).await)?;
        }
        self.templates.put(&template.name, (), now, hours(1)).await;
        Ok(template.name)
    }

    /// Removes the class's templates that have not been used for an hour, so that an account's quota is never reached.
    pub(crate) async fn sweep_templates(&self, class: &Ec2NodeClass, now: Time) {
        if self.swept.get(&class.metadata.uid, now).await.is_none() {
            self.swept.put(&class.metadata.uid, (), now, hours(1) / 2).await;
            if let Err(error) = self.delete_templates(class, Some(now - hours(1)), now).await {
                tracing::error!(%error, "could not remove old launch templates");
            }
        }
    }

    /// With `created_before`, only the idle ones.
    pub(crate) async fn delete_templates(
        &self,
        class: &Ec2NodeClass,
        created_before: Option<Time>,
        now: Time,
    ) -> AwsResult<()> {
        for (name, created) in
            self.aws.templates(&[self.cluster_filter(), tag_filter(keys::CLASS, &class.metadata.name)]).await?
        {
            let is_in_use = self.templates.get(&name, now).await.is_some();
            if created_before.is_none_or(|limit| created < limit && !is_in_use) {
                unless(&["InvalidLaunchTemplateName.NotFoundException"], self.aws.delete_template(&name).await)?;
            }
        }
        if created_before.is_none() {
            self.templates.clear().await;
        }
        Ok(())
    }
}
