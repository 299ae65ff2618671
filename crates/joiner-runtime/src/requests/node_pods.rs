//! Reads the pods of one node, with all that the API server had stored when the read began.
//!
//! A plain list gives that. But before Kubernetes 1.31, with an older etcd, or while its cache lags, the API server
//! answers one by reading every pod of the cluster from etcd. A few dozen of those at once overload a large cluster's
//! control plane. So there, Joiner asks for the latest resource version, and then for a list that is not older than
//! that. The API server answers that list from its cache, which is indexed by node.

use std::sync::atomic::{AtomicUsize, Ordering};

use http::Method;
use joiner_model::{Key, Kind, Object};
use tokio::sync::Mutex;

use crate::client::Page;
use crate::decoding::SharedDecoder;
use crate::{Api, ApiError};

/// Below this many pods, reading them all costs the API server little.
const LARGE_CLUSTER: usize = 5000;
/// The API server answers with this code if its cache has not reached a version within three seconds.
const CACHE_IS_BEHIND: u16 = 504;

type Pods = Vec<(Key, Object)>;

pub struct NodePods {
    decoder: SharedDecoder,
    pods_in_cluster: AtomicUsize,
    /// It is held during a read that may scan all pods of a large cluster.
    scan: Mutex<()>,
}

impl NodePods {
    pub fn new(decoder: SharedDecoder) -> Self {
        Self { decoder, pods_in_cluster: AtomicUsize::new(0), scan: Mutex::new(()) }
    }

    pub fn note_pod_count(&self, pods: usize) {
        self.pods_in_cluster.store(pods, Ordering::Relaxed);
    }

    pub async fn read(&self, api: &Api, node: &Key) -> Result<Pods, ApiError> {
        let on_node = format!("fieldSelector=spec.nodeName%3D{node}");
        if self.pods_in_cluster.load(Ordering::Relaxed) < LARGE_CLUSTER {
            return self.read_plainly(api, &on_node).await;
        }
        let version = latest_version(api).await?;
        if let Some(pods) = self.read_cache(api, &on_node, &version).await? {
            return Ok(pods);
        }
        let _turn = self.scan.lock().await;
        // With an older etcd, the cache advances only when some pod changes, which may have happened by now.
        match self.read_cache(api, &on_node, &version).await? {
            Some(pods) => Ok(pods),
            None => self.read_plainly(api, &on_node).await,
        }
    }

    async fn read_plainly(&self, api: &Api, selector: &str) -> Result<Pods, ApiError> {
        let (pods, _version) = self.decoder.list(api, Kind::Pod, &format!("&{selector}")).await?;
        Ok(pods)
    }

    /// Returns `None` if the API server's cache has not reached the version.
    async fn read_cache(&self, api: &Api, selector: &str, version: &str) -> Result<Option<Pods>, ApiError> {
        let all = Api::path(Kind::Pod, None);
        let path = format!("{all}?{selector}&resourceVersion={version}&resourceVersionMatch=NotOlderThan");
        let bytes = match api.send(Method::GET, &path, None).await {
            Err(error) if error.code == Some(CACHE_IS_BEHIND) => return Ok(None),
            outcome => outcome?,
        };
        let page = Page::parse(&bytes)?;
        let pods = page.items().map(|item| self.decoder.decode(Kind::Pod, item.as_bytes()));
        pods.collect::<Result<Pods, ApiError>>().map(Some)
    }
}

/// Any consistent list of pods has this version, so a short one will do.
async fn latest_version(api: &Api) -> Result<String, ApiError> {
    let page = api.json("GET", "/api/v1/namespaces/kube-system/pods?limit=1", None).await?;
    let version = page["metadata"]["resourceVersion"].as_str().map(String::from);
    version.ok_or_else(|| ApiError::new(None, "the API server sent a list of pods with no version"))
}
