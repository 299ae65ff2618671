use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::{Ec2NodeClass, Labels, Time, keys};
use joiner_engine::cloud::{CloudCall, CloudReply, CloudResult};
use joiner_model::Catalog;

use crate::api::{Aws, AwsResult, ClusterFacts, Filter, tag_filter};
use crate::errors::cloud_error;
use crate::{Overheads, Region};

pub(crate) const CLUSTER_TAG: &str = "eks:eks-cluster-name";

#[derive(Clone, Debug, Default)]
pub struct ProviderSettings {
    pub region: String,
    pub cluster_name: String,
    /// Asked of EKS if missing.
    pub cluster_endpoint: Option<String>,
    /// In base64.
    pub ca_bundle: String,
    pub isolated_vpc: bool,
    pub eks_control_plane: bool,
    pub overheads: Overheads,
}

/// What only the API server can tell.
#[derive(Clone, Default)]
pub(crate) struct ControlPlane {
    pub version: String,
    pub dns: Option<String>,
}

/// Values that are good until some time.
pub(crate) struct Cache<T>(Mutex<BTreeMap<String, (Time, T)>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }
}

impl<T: Clone> Cache<T> {
    pub async fn get(&self, key: &str, now: Time) -> Option<T> {
        self.0.lock().await.get(key).filter(|(until, _)| now < *until).map(|(_, value)| value.clone())
    }

    pub async fn put(&self, key: &str, value: T, now: Time, lifetime: Duration) -> T {
        let mut entries = self.0.lock().await;
        entries.retain(|_, (until, _)| now < *until);
        entries.insert(key.into(), (now + lifetime, value.clone()));
        value
    }

    pub async fn clear(&self) {
        self.0.lock().await.clear();
    }
}

pub(crate) const fn hours(count: u64) -> Duration {
    Duration::from_secs(3600 * count)
}

pub struct Provider {
    pub(crate) aws: Arc<dyn Aws>,
    pub(crate) settings: ProviderSettings,
    pub(crate) control_plane: Mutex<ControlPlane>,
    /// With the time of its next refresh.
    region: Mutex<Option<(Time, Arc<Region>)>>,
    cluster: Cache<ClusterFacts>,
    pub(crate) parameters: Cache<String>,
    pub(crate) profiles: Cache<String>,
    /// By their inputs.
    pub(crate) catalogs: Cache<(Arc<Region>, Arc<Catalog>)>,
    /// Launch templates that exist and were used lately.
    pub(crate) templates: Cache<()>,
    /// Classes whose old templates were removed lately.
    pub(crate) swept: Cache<()>,
}

impl Provider {
    pub fn new(aws: Arc<dyn Aws>, settings: ProviderSettings) -> Self {
        Self {
            aws,
            settings,
            control_plane: Mutex::default(),
            region: Mutex::default(),
            cluster: Cache::default(),
            parameters: Cache::default(),
            profiles: Cache::default(),
            catalogs: Cache::default(),
            templates: Cache::default(),
            swept: Cache::default(),
        }
    }

    /// `version` is `major.minor`, and `dns` the address of the cluster's DNS Service.
    pub async fn set_control_plane(&self, version: String, dns: Option<String>) {
        *self.control_plane.lock().await = ControlPlane { version, dns };
    }

    pub async fn execute(&self, call: CloudCall, now: Time) -> CloudResult {
        let done = |()| CloudReply::Done;
        let result = match call {
            CloudCall::Resolve(class) => {
                self.resolve(&class, now).await.map(|resolved| CloudReply::Resolved(Box::new(resolved)))
            }
            CloudCall::Release(class) => self.release(&class, now).await.map(done),
            CloudCall::Prepare(needs) => {
                self.prepare(&needs, now).await.map(|order| CloudReply::Prepared(serde_json::json!(order).to_string()))
            }
            CloudCall::Probe(needs) => self.probe(&needs, now).await.map(done),
            CloudCall::Launch { token, order, count } => self.launch(token, &order, count).await,
            CloudCall::List { token } => self.list(token.as_deref()).await.map(CloudReply::Instances),
            CloudCall::Inspect(instances) => self.inspect(instances).await.map(CloudReply::Fates),
            CloudCall::Tag { provider_id, node, claim } => self.tag(&provider_id, node, claim).await.map(done),
        };
        result.map_err(cloud_error)
    }

    async fn release(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<()> {
        self.delete_profiles(class).await?;
        self.delete_templates(class, None, now).await
    }

    /// Prices that cannot be had are kept from before, or taken from the built-in list, and asked for again soon.
    pub(crate) async fn region(&self, now: Time) -> AwsResult<Arc<Region>> {
        let mut slot = self.region.lock().await;
        let known = slot.as_ref().map(|(_, region)| region.clone());
        if let Some((_, region)) = slot.as_ref().filter(|(refresh, _)| now < *refresh) {
            return Ok(region.clone());
        }
        let (aws, settings) = (self.aws.as_ref(), &self.settings);
        let mut region = match Region::discover(aws, &settings.region, String::new()).await {
            Ok(region) => region,
            Err(error) => return known.ok_or(error),
        };
        let has_pricing_api = !settings.isolated_vpc && !settings.region.starts_with("us-gov");
        let listed = if has_pricing_api { region.load_list_prices(aws).await } else { Ok(()) };
        let errors: Vec<_> = [listed.err(), region.load_spot_prices(aws).await.err()].into_iter().flatten().collect();
        errors.iter().for_each(
            |error| tracing::error!(%error, "could not refresh prices; using the last known or the built-in ones"),
        );
        known.iter().for_each(|known| region.inherit_prices(known));
        if region.types.iter().all(|facts| facts.price.is_none()) {
            region.inherit_prices(&Region::built_in());
        }
        if !region.has_spot_prices() {
            region.estimate_spot_prices();
        }
        let region = known.filter(|known| **known == region).unwrap_or_else(|| Arc::new(region));
        *slot = Some((now + if errors.is_empty() { hours(12) } else { hours(1) / 6 }, region.clone()));
        Ok(region)
    }

    pub(crate) async fn cluster(&self, now: Time) -> AwsResult<ClusterFacts> {
        match self.cluster.get("", now).await {
            Some(facts) => Ok(facts),
            None => {
                Ok(self.cluster.put("", self.aws.cluster(&self.settings.cluster_name).await?, now, hours(1) / 12).await)
            }
        }
    }

    /// The tags that the stock IAM policy asks for, over the class's own.
    pub(crate) fn tags(&self, class: &Ec2NodeClass, more: (&str, &str)) -> Labels {
        let (cluster, owned) =
            (self.settings.cluster_name.as_str(), format!("kubernetes.io/cluster/{}", self.settings.cluster_name));
        let own = [(owned.as_str(), "owned"), (CLUSTER_TAG, cluster), (keys::CLASS, &class.metadata.name), more];
        class
            .spec
            .tags
            .clone()
            .into_iter()
            .flatten()
            .chain(own.map(|(key, value)| (key.into(), value.into())))
            .collect()
    }

    pub(crate) fn cluster_filter(&self) -> Filter {
        tag_filter(CLUSTER_TAG, &self.settings.cluster_name)
    }
}

/// A short name for some inputs, which every process and release computes alike.
pub(crate) fn digest(inputs: &impl serde::Serialize) -> u64 {
    use sha2::Digest;
    sha2::Sha256::digest(serde_json::to_vec(inputs).unwrap_or_default())
        .iter()
        .take(8)
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}
