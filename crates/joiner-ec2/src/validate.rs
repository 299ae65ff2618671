//! Finds what would make every launch of a class fail, before a pod waits for one. `resolve` calls it last. It owns the
//! results of the dry runs, which `fleet` sends.

use std::time::Duration;

use joiner_api::nodeclass::{ClassSpec, Family};
use joiner_api::{Ec2NodeClass, Labels, Time, keys};
use joiner_engine::cloud::{Cause, Failure};
use joiner_model::{CapacityType, Catalog};

use crate::api::AwsError;
use crate::cache::{Cache, digest};
use crate::capacity::kubelet_for;
use crate::devices::check_sharing;
use crate::errors::cloud_error;
use crate::expressions::KubeletExpressions;
use crate::launch_spec::LaunchSpec;
use crate::templates::Variation;
use crate::user_data::{MAX_BYTES, dropped_keys};
use crate::{AwsGates, Overheads, Provider, Region};

/// Why one of a class's conditions is False.
#[derive(Clone)]
pub struct NotReady {
    pub reason: &'static str,
    pub message: String,
}

impl NotReady {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[derive(Default)]
pub struct DryRunCache {
    /// The last result, by the digest of the dry run's inputs.
    results: Cache<DryRun>,
}

const DRY_RUN_LIFETIME: Duration = Duration::from_mins(30);
/// EC2 allows 50 tags on a resource, and a launch adds five.
const MAX_TAGS: usize = 45;

/// Finds what makes a class unfit to launch from, without a call to AWS.
pub fn check_settings(
    class: &Ec2NodeClass,
    region: &Region,
    overheads: Overheads,
    gates: AwsGates,
) -> Option<NotReady> {
    let unknown =
        class.metadata.unknown_value_problem().map(|problem| NotReady::new("UnknownValue", problem.to_string()));
    unknown
        .or_else(|| check_tags(&class.spec))
        .or_else(|| check_kubelet(&class.spec, region, overheads, gates).err())
        .or_else(|| check_sharing(class, gates))
}

fn check_kubelet(spec: &ClassSpec, region: &Region, overheads: Overheads, gates: AwsGates) -> Result<(), NotReady> {
    let Some(configuration) = &spec.kubelet else { return Ok(()) };
    if let Some(problem) = configuration.problems().first() {
        return Err(NotReady::new("InvalidKubeletConfiguration", problem.to_string()));
    }
    let kubelet = configuration.common();
    let first_expression = kubelet.expressions().into_iter().next().map(|(field, _)| field);
    if let Some(field) = first_expression.as_ref().filter(|_| !gates.kubelet_expressions) {
        let message = format!("{field} is no plain amount; write one, or set --aws-feature-gates NodeClassCEL=true");
        return Err(NotReady::new("KubeletExpressionsDisabled", message));
    }
    let expressions = KubeletExpressions::compile(kubelet)?;
    let family = spec.family();
    if let Some(name) =
        configuration.others().keys().next().filter(|_| ![Family::AL2023, Family::Custom].contains(&family))
    {
        let message = format!("{family} cannot apply spec.kubelet.{name}; set it in spec.userData, or use AL2023");
        return Err(NotReady::new("UnsupportedKubeletConfiguration", message));
    }
    for facts in region.types.iter().filter(|_| first_expression.is_some()) {
        kubelet_for(facts, spec, &expressions, overheads)?;
    }
    Ok(())
}

fn check_tags(spec: &ClassSpec) -> Option<NotReady> {
    let tags = spec.tags.as_ref()?;
    let is_too_long = |(key, value): &(&String, &String)| key.chars().count() > 128 || value.chars().count() > 256;
    let message = if let Some(key) =
        spec.reserved_tag().or(tags.keys().map(String::as_str).find(|key| key.starts_with("aws:")))
    {
        format!("the tag {key:?} in spec.tags is reserved; remove it")
    } else if let Some((key, _)) = tags.iter().find(is_too_long) {
        format!("the tag {key:?} in spec.tags is too long; EC2 takes keys of 128 characters and values of 256")
    } else if tags.len() > MAX_TAGS {
        format!("spec.tags has {} tags; EC2 leaves room for {MAX_TAGS}", tags.len())
    } else {
        return None;
    };
    Some(NotReady::new("TagValidationFailed", message))
}

/// Returns a note for each setting that the class's family has no way to honour.
pub fn idle_settings(spec: &ClassSpec) -> Vec<String> {
    let family = spec.family();
    let has_pods_per_core = spec.common_kubelet().pods_per_core.is_some();
    let mut notes: Vec<String> = Vec::new();
    if family == Family::Bottlerocket && has_pods_per_core {
        notes.push("spec.kubelet.podsPerCore has no effect on Bottlerocket; set maxPods".into());
    }
    if family.is_windows() && spec.instance_store_policy.is_some() {
        notes.push("spec.instanceStorePolicy mounts nothing on Windows; do that in spec.userData".into());
    }
    if family == Family::Bottlerocket {
        let dropped = dropped_keys(spec.user_data.as_deref().unwrap_or_default());
        if !dropped.is_empty() {
            notes.push(format!(
                "as under Karpenter, spec.userData cannot set {}; correct or remove that",
                dropped.join(", ")
            ));
        }
    }
    notes
}

#[derive(Default)]
pub struct Validation {
    pub user_data_bytes: usize,
    /// Why the class is not ready.
    pub not_ready: Option<NotReady>,
    pub dry_run_problem: Option<String>,
}

#[derive(Clone)]
enum DryRun {
    Passed,
    /// A policy denies the one type that was tried, which says nothing of the others.
    TypeDenied(String),
    /// The fault may pass, or be that of the one type, image or subnet that was tried.
    Failed(String),
    /// Every launch would fail.
    Fatal(NotReady),
}

/// Returns `None` if the error says nothing about the class.
fn classify_dry_run(error: AwsError) -> Option<DryRun> {
    let reason = match error.action {
        "CreateLaunchTemplate" => "CreateLaunchTemplateAuthCheckFailed",
        "CreateFleet" => "CreateFleetAuthCheckFailed",
        _ => "RunInstancesAuthCheckFailed",
    };
    // A template names no type or subnet, and every template of the class has the same disks and user data.
    let is_template_invalid = error.action == "CreateLaunchTemplate"
        && ["InvalidBlockDeviceMapping", "InvalidUserData.Malformed"].contains(&error.code.as_str());
    let Failure { cause, message, .. } = cloud_error(error).failure;
    match cause {
        Cause::Transient | Cause::Stale => None,
        Cause::TypeDenied => Some(DryRun::TypeDenied(message)),
        Cause::ActionDenied if !message.contains(":image/") => Some(DryRun::Fatal(NotReady::new(reason, message))),
        _ if is_template_invalid => Some(DryRun::Fatal(NotReady::new("LaunchTemplateInvalid", message))),
        _ => Some(DryRun::Failed(message)),
    }
}

impl Provider {
    /// Describes a launch of the cheapest plain type. `class` must have its resolved status.
    pub(crate) fn sample_launch(class: &Ec2NodeClass, catalog: &Catalog, pool: Option<&str>) -> LaunchSpec {
        let on_demand =
            (0..catalog.offerings.len()).filter(|id| catalog.offerings[*id].capacity_type == CapacityType::OnDemand);
        let rank = |id: &usize| (catalog.instance_type(*id).exotic, catalog.offerings[*id].price.to_bits());
        LaunchSpec {
            class: class.clone(),
            labels: Labels::from([(keys::POOL.into(), pool.unwrap_or(&class.metadata.name).into())]),
            taints: Vec::new(),
            machines: on_demand.min_by_key(rank).map(|id| catalog.offering_key(id)).into_iter().collect(),
            is_ranked: false,
            devices: Default::default(),
            min_values_relaxed: false,
        }
    }

    pub(crate) async fn validate(
        &self,
        class: &Ec2NodeClass,
        region: &Region,
        catalog: &Catalog,
        pool: Option<&str>,
        now: Time,
    ) -> Validation {
        let launch_spec = Self::sample_launch(class, catalog, pool);
        let image = class.status.amis.first().map_or("", |image| &image.id);
        // Any type gives user data of about the same size.
        let sample = region.types.first().and_then(|facts| self.variation(facts, &launch_spec, image).ok());
        let variation = sample.unwrap_or(Variation { image, ..Variation::default() });
        let bytes = match self.user_data(&launch_spec, &variation, now).await {
            Ok(text) => text.len(),
            Err(error) => {
                return Validation {
                    not_ready: Some(NotReady::new("UserDataInvalid", error.message)),
                    ..Validation::default()
                };
            }
        };
        let mut validation = Validation { user_data_bytes: bytes, ..Validation::default() };
        if bytes > MAX_BYTES {
            let message =
                format!("with the cluster's settings, spec.userData comes to {bytes} bytes; EC2 takes {MAX_BYTES}");
            validation.not_ready = Some(NotReady::new("UserDataSizeLimitExceeded", message));
        } else if catalog.offerings.is_empty() {
            let message = "no instance type in the class's zones suits its images, interfaces and placement group";
            validation.not_ready = Some(NotReady::new("NoInstanceTypes", message));
        } else if let Some(offering) = launch_spec.machines.first() {
            match self.cached_dry_run(&launch_spec, now).await {
                DryRun::Passed => {}
                DryRun::Fatal(not_ready) => validation.not_ready = Some(not_ready),
                DryRun::TypeDenied(message) | DryRun::Failed(message) => {
                    validation.dry_run_problem =
                        Some(format!("a dry run of {offering} failed, though other launches may work: {message}"));
                }
            }
        }
        validation
    }

    /// A failed dry run is repeated on every call, so that a corrected policy shows within a minute.
    async fn cached_dry_run(&self, launch_spec: &LaunchSpec, now: Time) -> DryRun {
        if self.settings.skips_dry_runs || self.settings.is_read_only {
            return DryRun::Passed;
        }
        let class = &launch_spec.class;
        let status = &launch_spec.class.status;
        let inputs =
            digest(&(&class.metadata.uid, &class.spec, &launch_spec.labels, &status.amis, &status.security_groups))
                .to_string();
        let last = self.dry_runs.results.get(&inputs, now).await;
        if let Some(settled @ (DryRun::Passed | DryRun::TypeDenied(_))) = last {
            return settled;
        }
        let outcome = match self.dry_run_launch(launch_spec, now).await {
            Ok(()) => DryRun::Passed,
            Err(error) => match classify_dry_run(error.clone()) {
                Some(outcome) => outcome,
                None => return last.unwrap_or(DryRun::Failed(format!("{}: {}", error.action, error.code))),
            },
        };
        self.dry_runs.results.put(&inputs, outcome, now, DRY_RUN_LIFETIME).await
    }
}
