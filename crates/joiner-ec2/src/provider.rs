use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::nodeclass::{ClassStatus, ImageStatus};
use joiner_api::{Ec2NodeClass, Labels, Time, keys};
use joiner_engine::cloud::{CloudCall, CloudReply, CloudResult};
use joiner_model::Catalog;

use crate::api::{Aws, AwsResult, Filter, PlacementGroup, Subnet, tag_filter};
use crate::cluster::KnownCluster;
use crate::errors::{cloud_error, invalid};
use crate::prices::Priced;
use crate::validate::DryRun;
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
    /// The interruption queue's name.
    pub queue: Option<String>,
    pub follows_zonal_shift: bool,
    pub ignores_reservations: bool,
    pub skips_dry_runs: bool,
    /// Whether to do nothing but look things up.
    pub is_read_only: bool,
    /// For how long a class's subnets and images are not looked up again.
    pub subnet_interval: Duration,
    pub image_interval: Duration,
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

    /// Makes an entry expire no later than this.
    pub async fn shorten(&self, key: &str, latest: Time) {
        if let Some((until, _)) = self.0.lock().await.get_mut(key) {
            *until = latest.min(*until);
        }
    }

    pub async fn take_keys(&self) -> Vec<String> {
        std::mem::take(&mut *self.0.lock().await).into_keys().collect()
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
    pub(crate) priced: Mutex<Option<Priced>>,
    /// Held while prices are loaded, which `priced` never is.
    pub(crate) price_refresh: Mutex<()>,
    pub(crate) cluster: Mutex<Option<KnownCluster>>,
    pub(crate) queue_url: Cache<String>,
    /// These three by class and generation.
    pub(crate) subnets: Cache<Vec<Subnet>>,
    pub(crate) images: Cache<Vec<ImageStatus>>,
    pub(crate) findings: Cache<(ClassStatus, Option<PlacementGroup>)>,
    /// Of dry runs, by their inputs.
    pub(crate) verdicts: Cache<DryRun>,
    /// By name: since when each has been seen to be unused.
    pub(crate) idle_profiles: Mutex<BTreeMap<String, Time>>,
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
            priced: Mutex::default(),
            price_refresh: Mutex::default(),
            cluster: Mutex::default(),
            queue_url: Cache::default(),
            subnets: Cache::default(),
            images: Cache::default(),
            findings: Cache::default(),
            verdicts: Cache::default(),
            idle_profiles: Mutex::default(),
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
            _ if self.settings.is_read_only && !matches!(call, CloudCall::Resolve(..)) => {
                Err(invalid("shadow mode", "nothing is written"))
            }
            CloudCall::Tidy(in_use) => self.tidy_profiles(&in_use, now).await,
            CloudCall::Receive => self.receive(now).await,
            CloudCall::Acknowledge(receipts) => self.acknowledge(&receipts, now).await.map(done),
            CloudCall::CheckHealth => self.check_health(now).await,
            CloudCall::Shifts => self.shifts(now).await,
            CloudCall::Resolve(class, pool) => self
                .resolve(&class, pool.as_deref(), now)
                .await
                .map(|resolved| CloudReply::Resolved(Box::new(resolved))),
            CloudCall::Release(class) => self.release(&class, now).await.map(done),
            CloudCall::Prepare(launch_spec) => self
                .prepare(&launch_spec, now)
                .await
                .map(|order| CloudReply::Prepared(serde_json::json!(order).to_string())),
            CloudCall::Probe(launch_spec) => self.probe(&launch_spec, now).await.map(done),
            CloudCall::Launch { token, order, count } => self.launch(token, &order, count).await,
            CloudCall::List { token } => self.list(token.as_deref()).await.map(CloudReply::Instances),
            CloudCall::Inspect(instances) => self.inspect(instances).await.map(CloudReply::InstanceStates),
            CloudCall::Tag { provider_id, node, claim } => self.tag(&provider_id, node, claim).await.map(done),
        };
        result.map_err(cloud_error)
    }

    async fn release(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<()> {
        self.delete_profiles(class).await?;
        self.delete_templates(class, None, now).await
    }

    pub(crate) async fn is_ipv6(&self) -> bool {
        self.control_plane.lock().await.dns.as_ref().is_some_and(|address| address.contains(':'))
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
