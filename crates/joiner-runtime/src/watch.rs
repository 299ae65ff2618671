//! Lists and watches one kind, decoding each object straight into the model.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use joiner_api::Meta;
use joiner_engine::Input;
use joiner_model::{Decoder, Key, Kind, Object};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;

use crate::{Api, ApiError};

const WATCH_SECONDS: u64 = 280;

pub enum Change {
    Input(Input),
    /// Why a kind cannot be followed, or `None` once it can.
    Trouble(Kind, Option<String>),
    /// A request for the engine's gauges.
    Scrape(tokio::sync::oneshot::Sender<crate::metrics::Page>),
}

/// One decoder for watches and replies alike, so that the pods of a workload share their spec wherever they came from.
#[derive(Clone, Default)]
pub(crate) struct SharedDecoder(Arc<Mutex<Decoder>>);

#[derive(Deserialize)]
struct Identity {
    metadata: Meta,
}

impl SharedDecoder {
    /// An object that cannot be read is logged and left out; it must not stop the others.
    pub fn decode(&self, kind: Kind, text: &[u8]) -> Option<(Key, Object)> {
        let decoded = self.0.lock().ok()?.decode(kind, &mut serde_json::Deserializer::from_slice(text));
        let name = || {
            serde_json::from_slice::<Identity>(text)
                .map_or_else(|_| Key::default(), |object| Key::from(&object.metadata))
        };
        decoded.inspect_err(|error| tracing::error!(%error, %kind, name = %name(), "could not read an object")).ok()
    }

    /// Returns the objects, and the version to watch from.
    pub async fn list(&self, api: &Api, kind: Kind, query: &str) -> Result<(Vec<(Key, Object)>, String), ApiError> {
        let mut objects = Vec::new();
        let each = |item: &str| objects.extend(self.decode(kind, item.as_bytes()));
        let version = api.list(&Api::path(kind, None), query, each).await?;
        Ok((objects, version))
    }
}

/// Follows one kind until the receiver is dropped.
pub async fn watch(api: Api, kind: Kind, changes: Sender<Change>) {
    follow(api, SharedDecoder::default(), kind, changes).await;
}

pub(crate) async fn follow(api: Api, decoder: SharedDecoder, kind: Kind, changes: Sender<Change>) {
    let mut watcher = Watcher { api, decoder, kind, changes, version: None, has_listed: false };
    let (mut failures, mut is_forbidden) = (0, false);
    while !watcher.changes.is_closed() {
        let Err(error) = watcher.list_and_watch().await else {
            failures = 0;
            continue;
        };
        watcher.version = watcher.version.filter(|_| error.code.is_none());
        // Karpenter's role does not cover LimitRanges.
        if kind == Kind::LimitRange && error.code == Some(403) {
            if !std::mem::replace(&mut is_forbidden, true) {
                tracing::info!(
                    detail = "the role may not list them, so their defaults are learned from DaemonSets' pods",
                    "not reading limit ranges"
                );
            }
            watcher.send(Change::Input(Input::Listed(kind, Vec::new()))).await;
            watcher.send(Change::Trouble(kind, None)).await;
            tokio::time::sleep(Duration::from_secs(600)).await;
        } else if kind.is_optional() && matches!(error.code, Some(403 | 404)) && !watcher.has_listed {
            // A feature that cannot work must not keep the rest from starting.
            if !std::mem::replace(&mut is_forbidden, true) {
                let detail = "install its CRD and let the role list and watch it, or switch its feature off";
                tracing::error!(%error, %kind, detail, "cannot read a kind, and takes it to have no objects");
                watcher.send(Change::Input(Input::Listed(kind, Vec::new()))).await;
            }
            tokio::time::sleep(Duration::from_secs(15)).await;
        } else if error.code != Some(410) {
            let hint = if error.code == Some(404) { "; is its CRD installed?" } else { "" };
            watcher.send(Change::Trouble(kind, Some(format!("cannot watch {}: {error}{hint}", kind.plural())))).await;
            failures = (failures + 1).min(5);
            tokio::time::sleep(Duration::from_millis(125 << failures)).await;
        }
    }
}

struct Watcher {
    api: Api,
    decoder: SharedDecoder,
    kind: Kind,
    changes: Sender<Change>,
    /// `None` when a list is needed.
    version: Option<String>,
    has_listed: bool,
}

impl Watcher {
    async fn send(&self, change: Change) {
        // The loop above ends when nobody listens.
        let _ = self.changes.send(change).await;
    }

    async fn list_and_watch(&mut self) -> Result<(), ApiError> {
        if self.version.is_none() {
            self.send(Change::Input(Input::Listing(self.kind))).await;
            let (objects, version) = self.decoder.list(&self.api, self.kind, "").await?;
            self.send(Change::Input(Input::Listed(self.kind, objects))).await;
            (self.version, self.has_listed) = (Some(version), true);
        }
        let from = self.version.as_deref().unwrap_or_default();
        let path = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={from}",
            Api::path(self.kind, None)
        );
        let mut body = self.api.open(Method::GET, &path, None).await?.into_body();
        self.send(Change::Trouble(self.kind, None)).await;
        let mut buffer: Vec<u8> = Vec::new();
        // A connection that died silently is given up soon after the server would have ended it.
        while let Some(frame) = tokio::time::timeout(Duration::from_secs(WATCH_SECONDS + 10), body.frame())
            .await
            .map_err(|error| ApiError::unanswered(&error))?
        {
            buffer.extend_from_slice(
                &frame.map_err(|error| ApiError::unanswered(&error))?.into_data().unwrap_or_default(),
            );
            let complete = buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            for line in buffer[..complete].split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
                self.handle(line).await?;
            }
            buffer.drain(..complete);
        }
        Ok(())
    }

    async fn handle(&mut self, line: &[u8]) -> Result<(), ApiError> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let garbled = |error: serde_json::Error| ApiError { code: Some(500), message: error.to_string() };
        let event: Event = serde_json::from_slice(line).map_err(garbled)?;
        let text = event.object.get().as_bytes();
        if event.r#type == "ERROR" {
            let status: serde_json::Value = serde_json::from_slice(text).map_err(garbled)?;
            return Err(ApiError {
                code: Some(status["code"].as_u64().unwrap_or(500) as u16),
                message: status["message"].to_string(),
            });
        }
        let decoded =
            matches!(event.r#type, "ADDED" | "MODIFIED").then(|| self.decoder.decode(self.kind, text)).flatten();
        let version = match decoded.as_ref().and_then(|(_, object)| object.version()) {
            Some(version) => version.to_string(),
            None => {
                let meta = serde_json::from_slice::<Identity>(text).map_err(garbled)?.metadata;
                if event.r#type == "DELETED" {
                    self.send(Change::Input(Input::Removed(
                        self.kind,
                        Key::from(&meta),
                        meta.resource_version.parse().unwrap_or(u64::MAX),
                    )))
                    .await;
                }
                meta.resource_version
            }
        };
        if let Some((key, object)) = decoded {
            self.send(Change::Input(Input::Changed(self.kind, key, object))).await;
        }
        self.version = Some(version);
        Ok(())
    }
}
