//! Instance profiles for classes that name a role.

use joiner_api::{Ec2NodeClass, Time, keys};

use crate::Provider;
use crate::api::{AwsResult, Profile};
use crate::errors::unless;
use crate::provider::{digest, hours};

impl Provider {
    fn profile_path(&self, class: &Ec2NodeClass) -> String {
        format!("/karpenter/{}/{}/{}/", self.settings.region, self.settings.cluster_name, class.metadata.uid)
    }

    async fn find_profile(&self, name: &str) -> AwsResult<Option<Profile>> {
        match self.aws.profile(name).await {
            Err(error) if error.code == "NoSuchEntity" => Ok(None),
            other => other.map(Some),
        }
    }

    /// The profile's name, or why there can be none.
    pub(crate) async fn ensure_profile(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<Result<String, String>> {
        let Some(role) = class.spec.role.as_deref().and_then(|role| role.rsplit('/').next()) else {
            return Ok(Ok(class.spec.instance_profile.clone().unwrap_or_default()));
        };
        // The name follows from the class and the role, so a repeat after a crash makes no second profile.
        let own_name = format!("{}_{}", self.settings.cluster_name, digest(&(&class.metadata.uid, role)));
        if let Some(name) = self.profiles.get(&own_name, now).await {
            return Ok(Ok(name));
        }
        for name in [&class.status.instance_profile, &own_name].into_iter().filter(|name| !name.is_empty()) {
            if self.find_profile(name).await?.is_some_and(|profile| profile.roles.iter().any(|held| held == role)) {
                return Ok(Ok(self.profiles.put(&own_name, name.clone(), now, hours(1) / 4).await));
            }
        }
        let tags = self.tags(class, (keys::REGION, &self.settings.region));
        unless(&["EntityAlreadyExists"], self.aws.create_profile(&own_name, &self.profile_path(class), &tags).await)?;
        match self.aws.add_role(&own_name, role).await {
            Err(error) if error.code == "NoSuchEntity" && error.message.to_lowercase().contains("role") => {
                Ok(Err(format!("spec.role names {role}, which IAM does not have")))
            }
            Err(error) => Err(error),
            Ok(()) => Ok(Ok(self.profiles.put(&own_name, own_name.clone(), now, hours(1) / 4).await)),
        }
    }

    pub(crate) async fn delete_profiles(&self, class: &Ec2NodeClass) -> AwsResult<()> {
        if self.settings.isolated_vpc {
            return Ok(());
        }
        for profile in self.aws.profiles(&self.profile_path(class)).await? {
            for role in &profile.roles {
                unless(&["NoSuchEntity"], self.aws.remove_role(&profile.name, role).await)?;
            }
            unless(&["NoSuchEntity"], self.aws.delete_profile(&profile.name).await)?;
        }
        Ok(())
    }
}
