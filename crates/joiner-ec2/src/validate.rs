//! Finds what would make every launch of a class fail, before a pod waits for one.

use joiner_api::nodeclass::{ClassSpec, Family};
use joiner_api::{Ec2NodeClass, Labels, Time, keys};
use joiner_engine::cloud::{Cause, LaunchNeeds};
use joiner_model::{Catalog, Market};

use crate::Provider;
use crate::api::AwsError;
use crate::errors::cloud_error;
use crate::provider::{digest, hours};
use crate::templates::Variation;
use crate::user_data::MOST_BYTES;

/// A condition's reason and message.
pub type Flaw = (&'static str, String);

/// EC2 allows a resource 50, and a launch adds five.
const MOST_TAGS: usize = 45;

pub fn tag_flaw(spec: &ClassSpec) -> Option<Flaw> {
    let tags = spec.tags.as_ref()?;
    let is_too_long = |(key, value): &(&String, &String)| key.chars().count() > 128 || value.chars().count() > 256;
    let message = if let Some(key) =
        spec.reserved_tag().or(tags.keys().map(String::as_str).find(|key| key.starts_with("aws:")))
    {
        format!("the tag {key:?} in spec.tags is reserved; remove it")
    } else if let Some((key, _)) = tags.iter().find(is_too_long) {
        format!("the tag {key:?} in spec.tags is too long; EC2 takes keys of 128 characters and values of 256")
    } else {
        (tags.len() > MOST_TAGS)
            .then(|| format!("spec.tags has {} tags; EC2 leaves room for {MOST_TAGS}", tags.len()))?
    };
    Some(("TagValidationFailed", message))
}

/// Settings that the class's family has no way to honour.
pub fn idle_settings(spec: &ClassSpec) -> Vec<String> {
    let (family, has_pods_per_core) =
        (spec.family(), spec.kubelet.as_ref().is_some_and(|kubelet| kubelet.pods_per_core.is_some()));
    let idle = [
        (
            family == Family::Bottlerocket && has_pods_per_core,
            "spec.kubelet.podsPerCore has no effect on Bottlerocket; set maxPods",
        ),
        (
            family.is_windows() && spec.instance_store_policy.is_some(),
            "spec.instanceStorePolicy mounts nothing on Windows; do that in spec.userData",
        ),
    ];
    idle.into_iter().filter(|(is_set, _)| *is_set).map(|(_, note)| note.into()).collect()
}

/// A denial that could be about the sample's type, image or subnet says nothing of the class.
fn verdict(error: AwsError) -> Result<Option<Flaw>, ()> {
    let reason = match error.action {
        "CreateLaunchTemplate" => "CreateLaunchTemplateAuthCheckFailed",
        "CreateFleet" => "CreateFleetAuthCheckFailed",
        _ => "RunInstancesAuthCheckFailed",
    };
    let failure = cloud_error(error).failure;
    match failure.cause {
        Cause::Forbidden if [":image/", ":subnet/"].iter().any(|kind| failure.message.contains(kind)) => Ok(None),
        Cause::Forbidden => Ok(Some((reason, failure.message))),
        Cause::Passing | Cause::Stale => Err(()),
        _ => Ok(None),
    }
}

impl Provider {
    /// A launch of the cheapest plain type. `class` has its resolved status.
    pub(crate) fn sample(class: &Ec2NodeClass, catalog: &Catalog, pool: Option<&str>) -> LaunchNeeds {
        let on_demand = (0..catalog.offerings.len()).filter(|id| catalog.offerings[*id].market == Market::OnDemand);
        let rank = |id: &usize| (catalog.instance_type(*id).exotic, catalog.offerings[*id].price.to_bits());
        LaunchNeeds {
            class: class.clone().into(),
            labels: Labels::from([(keys::POOL.into(), pool.unwrap_or(&class.metadata.name).into())]),
            taints: Vec::new(),
            machines: on_demand.min_by_key(rank).map(|id| catalog.machine(id)).into_iter().collect(),
            is_ranked: false,
            full_subnets: Vec::new(),
            devices: Default::default(),
            min_values_relaxed: false,
        }
    }

    /// Also returns the size of the user data.
    pub(crate) async fn validate(
        &self,
        class: &Ec2NodeClass,
        catalog: &Catalog,
        pool: Option<&str>,
        now: Time,
    ) -> (usize, Option<Flaw>) {
        let needs = Self::sample(class, catalog, pool);
        let image = class.status.amis.first().map_or("", |image| &image.id);
        let bytes = match self.user_data(&needs, Variation { image, max_pods: 110, efas: 0 }, now).await {
            Ok(text) => text.len(),
            Err(error) => return (0, Some(("UserDataInvalid", error.message))),
        };
        let flaw = if bytes > MOST_BYTES {
            let message =
                format!("with the cluster's settings, spec.userData comes to {bytes} bytes; EC2 takes {MOST_BYTES}");
            Some(("UserDataSizeLimitExceeded", message))
        } else if needs.machines.is_empty() {
            let message = "no instance type in the class's zones suits its images, interfaces and placement group";
            catalog.offerings.is_empty().then(|| ("NoInstanceTypes", message.into()))
        } else {
            self.check_permissions(&needs, now).await
        };
        (bytes, flaw)
    }

    /// A failure is looked into again every time, so that a mended policy shows within a minute.
    async fn check_permissions(&self, needs: &LaunchNeeds, now: Time) -> Option<Flaw> {
        let (class, status) = (&needs.class, &needs.class.status);
        let inputs = digest(&(&class.metadata.uid, &class.spec, &needs.labels, &status.amis, &status.security_groups))
            .to_string();
        let last = self.verdicts.get(&inputs, now).await;
        if self.settings.skips_dry_runs || self.settings.is_read_only || last == Some(None) {
            return None;
        }
        let Ok(flaw) = self.rehearse(needs, now).await.err().map_or(Ok(None), verdict) else { return last.flatten() };
        self.verdicts.put(&inputs, flaw, now, hours(1) / 2).await
    }
}
