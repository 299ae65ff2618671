//! Plain requests to the API server, each with a time limit. kube supplies the connections and the credentials.
//! Every other module reaches the API server through [`Api`].

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use joiner_engine::{Measure, Sample};
use joiner_model::{Key, Kind};
use kube::Config;
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::connections::Connections;
use crate::limits::Limits;
use crate::{ApiError, Pacer, record};

const PAGE: usize = 500;
/// How often one page is asked for while the API server answers with `Retry-After`.
const MAX_PAGE_TRIES: usize = 4;

#[derive(Clone)]
pub struct Api {
    pub(crate) connections: Arc<Connections>,
    pub(crate) limits: Limits,
    /// Without a pacer, requests are sent as fast as they come.
    pacer: Option<Arc<Pacer>>,
    /// Held while a request waits for the pacer. The clones that share it have one place in the pacer's queue.
    turn: Arc<Mutex<()>>,
}

/// One reply to a list.
#[derive(serde::Deserialize)]
pub struct Page<'a> {
    metadata: Value,
    #[serde(borrow)]
    items: Option<Vec<&'a serde_json::value::RawValue>>,
}

impl<'a> Page<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(bytes).map_err(|error| ApiError::unanswered(&error))
    }

    /// The JSON of each object.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.items.iter().flatten().map(|item| item.get())
    }
}

impl Api {
    /// From `KUBECONFIG`, the home kubeconfig or the pod's service account.
    pub async fn connect() -> anyhow::Result<Self> {
        Self::new(Config::infer().await.context("cannot find a cluster; set KUBECONFIG, or run in a pod")?)
    }

    /// Connects as kubectl would with `--kubeconfig` and `--context`.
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

    pub(crate) fn new(config: Config) -> anyhow::Result<Self> {
        let connections = Arc::new(Connections::new(config)?);
        Ok(Self { connections, limits: Limits::default(), pacer: None, turn: Arc::default() })
    }

    /// A client whose requests, with those of all the clients made from it, keep to the pacer's rate.
    pub(crate) fn paced(&self, pacer: Pacer) -> Self {
        Self { pacer: Some(Arc::new(pacer)), ..self.with_own_turn() }
    }

    /// A client that takes turns with this one, so that neither waits for all of the other's requests.
    pub(crate) fn with_own_turn(&self) -> Self {
        Self { turn: Arc::default(), ..self.clone() }
    }

    pub fn server(&self) -> String {
        self.connections.config.cluster_url.to_string()
    }

    pub fn namespace(&self) -> &str {
        &self.connections.config.default_namespace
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

    /// Returns all the objects of a collection at once, so it suits only small ones.
    pub async fn items(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        let items = self.json("GET", path, None).await?["items"].take();
        let items: Option<Vec<Value>> = serde_json::from_value(items).map_err(|error| ApiError::unanswered(&error))?;
        Ok(items.unwrap_or_default())
    }

    /// Gives `each` the JSON of every object of a collection, page by page, until it fails. Returns the version to
    /// watch from.
    pub async fn list(
        &self,
        path: &str,
        query: &str,
        mut each: impl FnMut(&str) -> Result<(), ApiError>,
    ) -> Result<String, ApiError> {
        let mut next = String::new();
        loop {
            let bytes = self.page(&format!("{path}?limit={PAGE}&continue={next}{query}")).await?;
            let page = Page::parse(&bytes)?;
            page.items().try_for_each(&mut each)?;
            next = page.metadata["continue"].as_str().unwrap_or_default().into();
            if next.is_empty() {
                return Ok(page.metadata["resourceVersion"].as_str().unwrap_or_default().into());
            }
        }
    }

    /// Repeats a page that was throttled, since starting the list again would cost a busy server far more.
    async fn page(&self, path: &str) -> Result<Vec<u8>, ApiError> {
        let mut tries = 1;
        loop {
            match self.send_within(self.limits.page, Method::GET, path, None).await {
                Err(error) if !error.retry_after.is_zero() && tries < MAX_PAGE_TRIES => sleep(error.retry_after).await,
                outcome => return outcome,
            }
            tries += 1;
        }
    }

    /// `method` is HTTP's; a PATCH is a JSON merge patch.
    pub async fn json(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let method = Method::from_bytes(method.as_bytes()).map_err(|error| ApiError::unanswered(&error))?;
        serde_json::from_slice(&self.send(method, path, body).await?).map_err(|error| ApiError::unanswered(&error))
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Vec<u8>, ApiError> {
        self.send_within(self.limits.request, method, path, body).await
    }

    async fn send_within(
        &self,
        limit: Duration,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Vec<u8>, ApiError> {
        let response = self.open(limit, method, path, body).await?;
        self.read(limit, response).await
    }

    /// Returns the body of a successful response, as soon as its headers have come.
    pub(crate) async fn open(
        &self,
        limit: Duration,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Body, ApiError> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let bytes = body.map_or_else(Vec::new, |body| body.to_string().into_bytes());
        let request = Request::builder()
            .method(&method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(Body::from(bytes))
            .map_err(|error| ApiError::new(Some(400), error.to_string()))?;
        if let Some(pacer) = &self.pacer {
            let _turn = self.turn.lock().await;
            pacer.wait().await;
        }
        let began = Instant::now();
        let outcome = self.within(limit, self.connections.client().send(request)).await;
        measure(&method, outcome.as_ref().ok().map(Response::status), began.elapsed());
        let (head, body) = outcome?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        // The old client would read a rotated token only within a minute.
        if head.status == StatusCode::UNAUTHORIZED {
            self.connections.replace_if_older_than(began);
        }
        Err(ApiError::from_response(&head, &self.read(limit, body).await.unwrap_or_default()))
    }

    async fn read(&self, limit: Duration, body: Body) -> Result<Vec<u8>, ApiError> {
        Ok(self.within(limit, body.collect()).await?.to_bytes().into())
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        let began = Instant::now();
        let Ok(outcome) = timeout(limit, work).await else {
            self.connections.replace_if_older_than(began);
            return Err(ApiError::new(None, format!("the API server did not answer in {}s", limit.as_secs_f64())));
        };
        outcome.map_err(|error| ApiError::unanswered(&error))
    }
}

/// Under the names that client-go uses.
fn measure(method: &Method, status: Option<StatusCode>, took: Duration) {
    let code = status.as_ref().map_or("<error>", StatusCode::as_str);
    let verb = method.as_str();
    record(Sample::new(Measure::Counter, "client_go_request_total", &[("code", code), ("method", verb)], 1.0));
    record(Sample::new(
        Measure::Histogram,
        "client_go_request_duration_seconds",
        &[("verb", verb)],
        took.as_secs_f64(),
    ));
}
