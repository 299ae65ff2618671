//! Finds and removes what a deleted cluster has left in the account, for the `sweep` command.

use joiner_api::keys;
use joiner_engine::cloud::InstanceQuery;

use crate::Provider;
use crate::api::{AwsResult, Profile, tag_filter};
use crate::errors::{ignore_codes, invalid};

#[derive(Debug, Default)]
pub struct Leftovers {
    /// Provider IDs, each with its instance type.
    pub instances: Vec<(String, String)>,
    pub templates: Vec<String>,
    pub profiles: Vec<Profile>,
}

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        self.instances.is_empty() && self.templates.is_empty() && self.profiles.is_empty()
    }
}

impl Provider {
    /// Only what carries the tags of the cluster and of a class, or lies under the cluster's IAM path. It fails unless
    /// EKS says that there is no such cluster.
    pub async fn leftovers(&self) -> AwsResult<Leftovers> {
        let name = &self.settings.cluster_name;
        match self.aws.cluster(name).await {
            Err(error) if error.code == "ResourceNotFoundException" => {}
            Err(error) => return Err(error),
            Ok(_) => return Err(invalid("sweep", format!("the cluster {name} still exists; use `joiner teardown`"))),
        }
        let live = self.list(None).await?.into_iter().filter(|instance| instance.is_live);
        let templates = self.aws.templates(&[self.cluster_filter(), tag_filter(keys::CLASS, "*")]).await?;
        Ok(Leftovers {
            instances: live.map(|instance| (instance.provider_id, instance.machine.instance_type)).collect(),
            templates: templates.into_iter().map(|(name, _)| name).collect(),
            profiles: self.aws.profiles(&self.cluster_path()).await?,
        })
    }

    pub async fn sweep(&self, leftovers: &Leftovers) -> AwsResult<()> {
        let to_terminate = |(id, _): &(String, String)| InstanceQuery { provider_id: id.clone(), terminate: true };
        self.inspect(leftovers.instances.iter().map(to_terminate).collect()).await?;
        for name in &leftovers.templates {
            ignore_codes(&["InvalidLaunchTemplateName.NotFoundException"], self.aws.delete_template(name).await)?;
        }
        for profile in &leftovers.profiles {
            self.delete_profile(profile).await?;
        }
        Ok(())
    }
}
