//! Plain requests to the API server. kube supplies the connection and the credentials; retries are the engine's.

use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use joiner_engine::{Measure, Sample};
use joiner_model::{Key, Kind};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;

use crate::record;

const PAGE: usize = 500;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct ApiError {
    /// `None` if no answer came.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub(crate) fn unanswered(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self { code: None, message: causes.last().map(ToString::to_string).unwrap_or_default() }
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

#[derive(Clone)]
pub struct Api {
    config: Arc<Config>,
    client: Arc<RwLock<Client>>,
}

impl Api {
    /// From `KUBECONFIG`, the home kubeconfig or the pod's service account.
    pub async fn connect() -> anyhow::Result<Self> {
        Self::new(Config::infer().await.context("cannot find a cluster; set KUBECONFIG, or run in a pod")?)
    }

    /// As kubectl would with these two flags.
    pub async fn from_kubeconfig(path: Option<&std::path::Path>, context: Option<&str>) -> anyhow::Result<Self> {
        let file = match (path, context) {
            (None, None) => return Self::connect().await,
            (None, _) => Kubeconfig::read()?,
            (Some(path), _) => {
                Kubeconfig::read_from(path).with_context(|| format!("cannot read {}", path.display()))?
            }
        };
        let options = KubeConfigOptions { context: context.map(Into::into), ..KubeConfigOptions::default() };
        Self::new(Config::from_custom_kubeconfig(file, &options).await?)
    }

    pub fn server(&self) -> String {
        self.config.cluster_url.to_string()
    }

    /// All the objects of a collection, for those that are few.
    pub async fn items(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        Ok(serde_json::from_value(self.json("GET", path, None).await?["items"].take()).unwrap_or_default())
    }

    /// Gives `each` the JSON of every object of a collection, page by page. Returns the version to watch from.
    pub async fn list(&self, path: &str, query: &str, mut each: impl FnMut(&str)) -> Result<String, ApiError> {
        #[derive(serde::Deserialize)]
        struct Page<'a> {
            metadata: Value,
            #[serde(borrow)]
            items: Option<Vec<&'a serde_json::value::RawValue>>,
        }
        let mut next = String::new();
        loop {
            let bytes = self.send(Method::GET, &format!("{path}?limit={PAGE}&continue={next}{query}"), None).await?;
            let page: Page = serde_json::from_slice(&bytes).map_err(|error| ApiError::unanswered(&error))?;
            page.items.iter().flatten().for_each(|item| each(item.get()));
            next = page.metadata["continue"].as_str().unwrap_or_default().into();
            if next.is_empty() {
                return Ok(page.metadata["resourceVersion"].as_str().unwrap_or_default().into());
            }
        }
    }

    fn new(mut config: Config) -> anyhow::Result<Self> {
        // It would repeat a 429, which is also how a PodDisruptionBudget refuses an eviction.
        config.default_retry = false;
        config.headers.push((USER_AGENT, HeaderValue::from_static(concat!("joiner/", env!("CARGO_PKG_VERSION")))));
        let client = Client::try_from(config.clone()).context("cannot use the cluster's credentials")?;
        Ok(Self { config: Arc::new(config), client: Arc::new(RwLock::new(client)) })
    }

    pub fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    /// The authority that Joiner itself trusts, in base64, byte for byte as it was given: it is part of the class hash.
    pub fn ca_bundle(&self) -> Option<String> {
        let from_kubeconfig = || {
            let config = Kubeconfig::read().ok()?;
            let context = config
                .contexts
                .iter()
                .find(|context| Some(&context.name) == config.current_context.as_ref())?
                .context
                .as_ref()?;
            let cluster = config.clusters.iter().find(|cluster| cluster.name == context.cluster)?.cluster.clone()?;
            cluster
                .certificate_authority_data
                .or_else(|| Some(BASE64_STANDARD.encode(std::fs::read(cluster.certificate_authority?).ok()?)))
        };
        from_kubeconfig().or_else(|| {
            Some(BASE64_STANDARD.encode(std::fs::read("/var/run/secrets/kubernetes.io/serviceaccount/ca.crt").ok()?))
        })
    }

    pub fn path(kind: Kind, key: Option<&Key>) -> String {
        let root = if kind.api_version() == "v1" { "/api" } else { "/apis" };
        let namespace = key
            .map(Key::namespace)
            .filter(|name| !name.is_empty())
            .map_or(String::new(), |name| format!("/namespaces/{name}"));
        format!(
            "{root}/{}{namespace}/{}{}",
            kind.api_version(),
            kind.plural(),
            key.map_or(String::new(), |key| format!("/{}", key.name()))
        )
    }

    pub(crate) async fn open(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response<Body>, ApiError> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let bytes = body.map_or_else(Vec::new, |body| body.to_string().into_bytes());
        let (verb, began) = (method.to_string(), Instant::now());
        let request =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(Body::from(bytes));
        let request = request.map_err(|error| ApiError { code: Some(400), message: error.to_string() })?;
        let client = self.client.read().unwrap_or_else(|poisoned| poisoned.into_inner()).clone();
        let outcome = tokio::time::timeout(TIMEOUT, client.send(request)).await;
        let code =
            outcome.iter().flatten().next().map_or("<error>".into(), |response| response.status().as_u16().to_string());
        record(Sample::new(Measure::Counter, "client_go_request_total", &[("code", &code), ("method", &verb)], 1.0));
        record(Sample::new(
            Measure::Histogram,
            "client_go_request_duration_seconds",
            &[("verb", &verb)],
            began.elapsed().as_secs_f64(),
        ));
        let response = match outcome {
            Ok(response) => response.map_err(|error| ApiError::unanswered(&error))?,
            Err(elapsed) => return Err(ApiError::unanswered(&elapsed)),
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        // A new client reads the token afresh, which the old one would do only within a minute.
        if status == 401
            && let Ok(fresh) = Client::try_from(Config::clone(&self.config))
            && let Ok(mut client) = self.client.write()
        {
            *client = fresh;
        }
        let details: Value = serde_json::from_slice(&read(response).await.unwrap_or_default()).unwrap_or_default();
        Err(ApiError {
            code: Some(status.as_u16()),
            message: details["message"].as_str().map_or(status.to_string(), Into::into),
        })
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Vec<u8>, ApiError> {
        read(self.open(method, path, body).await?).await
    }

    /// `method` is HTTP's; a PATCH is a JSON merge patch.
    pub async fn json(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let method = Method::from_bytes(method.as_bytes()).map_err(|error| ApiError::unanswered(&error))?;
        serde_json::from_slice(&self.send(method, path, body).await?).map_err(|error| ApiError::unanswered(&error))
    }
}

async fn read(response: Response<Body>) -> Result<Vec<u8>, ApiError> {
    match tokio::time::timeout(TIMEOUT, response.into_body().collect()).await {
        Ok(body) => Ok(body.map_err(|error| ApiError::unanswered(&error))?.to_bytes().into()),
        Err(elapsed) => Err(ApiError::unanswered(&elapsed)),
    }
}
