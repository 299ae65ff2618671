//! Creates and deletes the instance profiles of classes that name a role, and owns what is remembered of them.
//! `resolve` puts the profile's name in the class's status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::{Ec2NodeClass, Time, keys};
use joiner_engine::cloud::CloudReply;

use crate::Provider;
use crate::api::{AwsResult, Profile};
use crate::cache::{Cache, digest};
use crate::errors::ignore_codes;
use crate::validate::NotReady;

const VERIFIED_LIFETIME: Duration = Duration::from_mins(15);
const DELETE_UNUSED_AFTER: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct ProfileCache {
    /// The profile that was lately seen to hold a class's role, by the name that Joiner would give it.
    verified: Cache<String>,
    /// When each profile was first seen to be unused, by its name.
    unused_since: Mutex<BTreeMap<String, Time>>,
}

/// What Karpenter's early releases put after the cluster's name: FNV-1 of the region and the class's name.
fn legacy_suffix(region: &str, class: &str) -> u64 {
    joiner_api::fnv(format!("{region}{class}").as_bytes())
}

fn role_name(class: &Ec2NodeClass) -> Option<&str> {
    class.spec.role.as_deref()?.rsplit('/').next()
}

impl Provider {
    /// The name follows from the class and the role, so a repeat after a crash makes no second profile.
    fn profile_name(&self, class: &Ec2NodeClass, role: &str) -> String {
        format!("{}_{}", self.settings.cluster_name, digest(&(&class.metadata.uid, role)))
    }

    /// The profile in the class's status, if its name shows that it is for the present role, whatever else was edited.
    pub(crate) fn stored_profile(&self, class: &Ec2NodeClass) -> Option<String> {
        Some(self.profile_name(class, role_name(class)?)).filter(|name| *name == class.status.instance_profile)
    }

    pub(crate) fn cluster_path(&self) -> String {
        format!("/karpenter/{}/{}/", self.settings.region, self.settings.cluster_name)
    }

    fn profile_path(&self, class: &Ec2NodeClass) -> String {
        format!("{}{}/", self.cluster_path(), class.metadata.uid)
    }

    async fn find_profile(&self, name: &str) -> AwsResult<Option<Profile>> {
        match self.aws.profile(name).await {
            Err(error) if error.code == "NoSuchEntity" => Ok(None),
            other => other.map(Some),
        }
    }

    /// Returns the profile's name, or why the class can have none.
    pub(crate) async fn ensure_profile(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<Result<String, NotReady>> {
        let Some(role) = role_name(class) else {
            return Ok(Ok(class.spec.instance_profile.clone().unwrap_or_default()));
        };
        if self.settings.is_read_only {
            return Ok(Ok(class.status.instance_profile.clone()));
        }
        let own_name = self.profile_name(class, role);
        if let Some(name) = self.profiles.verified.get(&own_name, now).await {
            return Ok(Ok(name));
        }
        for name in [&class.status.instance_profile, &own_name].into_iter().filter(|name| !name.is_empty()) {
            if self.find_profile(name).await?.is_some_and(|profile| profile.roles.iter().any(|held| held == role)) {
                return Ok(Ok(self.profiles.verified.put(&own_name, name.clone(), now, VERIFIED_LIFETIME).await));
            }
        }
        let tags = self.tags(class, (keys::REGION, &self.settings.region));
        ignore_codes(
            &["EntityAlreadyExists"],
            self.aws.create_profile(&own_name, &self.profile_path(class), &tags).await,
        )?;
        match self.aws.add_role(&own_name, role).await {
            Err(error) if error.code == "NoSuchEntity" && error.message.to_lowercase().contains("role") => {
                Ok(Err(NotReady::new("RoleNotFound", format!("spec.role names {role}, which IAM does not have"))))
            }
            Err(error) => Err(error),
            Ok(()) => Ok(Ok(self.profiles.verified.put(&own_name, own_name.clone(), now, VERIFIED_LIFETIME).await)),
        }
    }

    pub(crate) async fn delete_profiles(&self, class: &Ec2NodeClass) -> AwsResult<()> {
        if self.settings.isolated_vpc {
            return Ok(());
        }
        let legacy =
            format!("{}_{}", self.settings.cluster_name, legacy_suffix(&self.settings.region, &class.metadata.name));
        let mut own = match self.aws.profiles(&self.profile_path(class)).await {
            // Whoever brings their own profile may have given the controller no rights in IAM.
            Err(error) if error.code == "AccessDenied" && class.spec.role.is_none() => return Ok(()),
            listed => listed?,
        };
        if class.spec.instance_profile.as_ref() != Some(&legacy) {
            own.extend(self.find_profile(&legacy).await?);
        }
        for profile in &own {
            self.delete_profile(profile).await?;
        }
        Ok(())
    }

    pub(crate) async fn delete_profile(&self, profile: &Profile) -> AwsResult<()> {
        for role in &profile.roles {
            ignore_codes(&["NoSuchEntity"], self.aws.remove_role(&profile.name, role).await)?;
        }
        ignore_codes(&["NoSuchEntity"], self.aws.delete_profile(&profile.name).await)
    }

    /// Deletes the profiles that this process has seen unused for an hour. A restart only delays their deletion.
    pub(crate) async fn delete_unused_profiles(&self, in_use: &BTreeSet<String>, now: Time) -> AwsResult<CloudReply> {
        if self.settings.isolated_vpc {
            return Ok(CloudReply::Off);
        }
        let mut unused = self.aws.profiles(&self.cluster_path()).await?;
        unused.retain(|profile| !in_use.contains(&profile.name));
        let mut unused_since = self.profiles.unused_since.lock().await;
        unused_since.retain(|name, _| unused.iter().any(|profile| profile.name == *name));
        for profile in &unused {
            if now >= *unused_since.entry(profile.name.clone()).or_insert(now) + DELETE_UNUSED_AFTER {
                self.delete_profile(profile).await?;
                self.profiles.verified.clear().await;
            }
        }
        Ok(CloudReply::Done)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_old_name_is_karpenters() {
        assert_eq!(super::legacy_suffix("us-west-2", "default"), 4_067_990_795_380_418_201);
    }
}
