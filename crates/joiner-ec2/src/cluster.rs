//! Owns what is known of the cluster: the API server's version and DNS address, and EKS's description. `images` needs
//! the version, and `templates` puts the rest in user data.
//!
//! A class's status has no place for EKS's description, so it is kept in an annotation. That lets launches go on after
//! a restart while EKS is down.

use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::nodeclass::{ClassSpec, Family};
use joiner_api::{Ec2NodeClass, Time};
use joiner_engine::cloud::CLUSTER_ANNOTATION;
use serde::{Deserialize, Serialize};

use crate::Provider;
use crate::api::{AwsError, AwsResult, ClusterFacts};

const REFRESH: Duration = Duration::from_secs(5 * 60);
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ClusterCache {
    control_plane: Mutex<ControlPlane>,
    described: Mutex<Option<KnownCluster>>,
}

/// What only the API server can tell.
#[derive(Default)]
struct ControlPlane {
    version: String,
    dns: Option<String>,
}

impl ClusterCache {
    pub async fn set_control_plane(&self, version: String, dns: Option<String>) {
        *self.control_plane.lock().await = ControlPlane { version, dns };
    }

    /// Returns the API server's version, as `major.minor`.
    pub async fn version(&self) -> String {
        self.control_plane.lock().await.version.clone()
    }

    /// Returns the address of the cluster's DNS Service.
    pub async fn dns(&self) -> Option<String> {
        self.control_plane.lock().await.dns.clone()
    }

    pub async fn is_ipv6(&self) -> bool {
        self.dns().await.is_some_and(|address| address.contains(':'))
    }
}

/// EKS's last answer.
#[derive(Clone)]
struct KnownCluster {
    facts: ClusterFacts,
    refresh_at: Time,
    /// Why the last refresh failed.
    error: Option<AwsError>,
}

/// The value of the annotation.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// A class that is copied to another cluster gets a new UID, and must not send its nodes to this one.
    class_uid: String,
    #[serde(flatten)]
    facts: ClusterFacts,
}

impl Provider {
    /// Returns EKS's description, or the last one if a refresh fails. No lock is held during the call, which may hang.
    pub(crate) async fn describe_cluster(&self, now: Time) -> AwsResult<ClusterFacts> {
        let known = self.cluster.described.lock().await.clone();
        if let Some(known) = known.as_ref().filter(|known| now < known.refresh_at) {
            return Ok(known.facts.clone());
        }
        let next = match (self.aws.cluster(&self.settings.cluster_name).await, known) {
            (Ok(facts), _) => KnownCluster { facts, refresh_at: now + REFRESH, error: None },
            (Err(error), Some(known)) => {
                KnownCluster { facts: known.facts, refresh_at: now + RETRY, error: Some(error) }
            }
            (Err(error), None) => return Err(error),
        };
        Ok(self.cluster.described.lock().await.insert(next).facts.clone())
    }

    /// Takes the class's record for the last answer, if this process has had none. EKS is still asked first.
    pub(crate) async fn restore_cluster_record(&self, class: &Ec2NodeClass, now: Time) {
        let text = class.metadata.annotation(CLUSTER_ANNOTATION).unwrap_or_default();
        if let Ok(Record { class_uid, facts }) = serde_json::from_str(text)
            && class_uid == class.metadata.uid
        {
            self.cluster.described.lock().await.get_or_insert(KnownCluster { facts, refresh_at: now, error: None });
        }
    }

    pub(crate) async fn cluster_record(&self, class: &Ec2NodeClass) -> Option<String> {
        let facts = self.cluster.described.lock().await.as_ref()?.facts.clone();
        serde_json::to_string(&Record { class_uid: class.metadata.uid.clone(), facts }).ok()
    }

    /// EKS is asked only if the settings do not say all that the family's user data needs.
    fn needs_eks(&self, spec: &ClassSpec) -> bool {
        spec.family() == Family::AL2023 || spec.family() != Family::Custom && self.settings.cluster_endpoint.is_none()
    }

    /// Fails if the class's nodes cannot be told of the cluster. Returns the error of a refresh that failed.
    pub(crate) async fn refresh_cluster_for(&self, spec: &ClassSpec, now: Time) -> AwsResult<Option<AwsError>> {
        if !self.needs_eks(spec) {
            return Ok(None);
        }
        self.describe_cluster(now).await?;
        Ok(self.cluster.described.lock().await.as_ref().and_then(|known| known.error.clone()))
    }

    /// Returns what the family's user data needs, however old it is, so that a launch never waits for a refresh.
    pub(crate) async fn cluster_for(&self, spec: &ClassSpec, now: Time) -> AwsResult<ClusterFacts> {
        let known = self.cluster.described.lock().await.clone();
        let facts = match known {
            _ if !self.needs_eks(spec) => ClusterFacts::default(),
            Some(known) => known.facts,
            None => self.describe_cluster(now).await?,
        };
        Ok(ClusterFacts { endpoint: self.settings.cluster_endpoint.clone().unwrap_or(facts.endpoint), ..facts })
    }
}
