//! Lists one kind, and then follows it with one watch after another, each from the last version seen.
//!
//! After any failure the kind counts as stale, until a bookmark or the timely end of a watch shows that the API server
//! has sent all that was missed. The kind is listed again only if that version has expired, or if its watch stays
//! broken.
//!
//! `leader` runs one of these for each kind, and passes its [`Change`]s to the engine. `stream` reads one watch
//! request.
//!
//! kube's `watcher` is not used, because it hides what the engine has to know:
//!
//! - It reconnects without a word when a watch goes silent, just as when one ends on time, and it swallows bookmarks.
//!   So a stale cache could not be noticed within 45 seconds, nor could the moment at which it has caught up.
//! - Its errors carry no headers, so `Retry-After` would be lost. Only kube's retry layer reads that header, and it is
//!   off because the engine owns retries. A page that is throttled would also restart its whole list.
//! - It decodes through `Deserialize`, which cannot be given the [`SharedDecoder`] that lets pods share their spec, and
//!   one object that does not decode fails its whole page. A wrapper of raw JSON would mend only this point.
//! - It lists again only when the version has expired, and never because a watch stays broken.
//!
//! Its `Init` event could stand in for [`Input::Listing`].

mod stream;
#[cfg(test)]
mod tests;

use std::time::Duration;

use joiner_engine::Input;
use joiner_model::{Key, Kind, KnownObjects};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use self::stream::Stream;
use crate::decoding::SharedDecoder;
use crate::{Api, ApiError};

/// The pause after a failure grows to 32 times the first.
const MAX_DOUBLINGS: u32 = 5;
/// How often Joiner asks again for a kind that Karpenter's role does not cover.
const FORBIDDEN_KIND_RETRY: Duration = Duration::from_secs(600);
/// How often Joiner asks again for an optional feature's kind that it cannot read.
const OPTIONAL_KIND_RETRY: Duration = Duration::from_secs(15);

pub enum Change {
    Input(Input),
    /// Why a kind cannot be followed, or `None` once it can.
    WatchProblem(Kind, Option<String>),
    /// A request for the objects that the receiver has of a kind, before that is listed again. The list waits
    /// until the request is answered or dropped.
    Relist(Kind, oneshot::Sender<KnownObjects>),
    /// A request for the engine's gauges.
    Scrape(oneshot::Sender<crate::metrics::Page>),
}

/// Follows one kind until the receiver is dropped.
pub async fn watch(api: Api, kind: Kind, changes: Sender<Change>) {
    follow(api, SharedDecoder::default(), kind, changes).await;
}

pub(crate) async fn follow(api: Api, decoder: SharedDecoder, kind: Kind, changes: Sender<Change>) {
    let mut watcher = Watcher {
        api,
        decoder,
        kind,
        changes,
        version: None,
        has_listed: false,
        is_done_without: false,
        failures: 0,
        outage: None,
    };
    while !watcher.changes.is_closed() {
        if let Err(error) = watcher.list_and_watch().await {
            let pause = watcher.handle_failure(&error).await;
            sleep(pause.max(error.retry_after)).await;
        }
    }
}

/// Succeeds if this process can list the kind, and can watch it from start to end.
pub(crate) async fn probe(api: &Api, kind: Kind) -> Result<(), ApiError> {
    let page = api.json("GET", &format!("{}?limit=1", Api::path(kind, None)), None).await?;
    let version = page["metadata"]["resourceVersion"].as_str().unwrap_or_default();
    let mut stream = Stream::open(api, kind, version, api.limits.catch_up).await?;
    while let Some(json) = stream.next_event().await? {
        Event::parse(json)?;
    }
    check_length(api, &stream)
}

fn check_length(api: &Api, stream: &Stream) -> Result<(), ApiError> {
    if stream.age() < api.limits.shortest_watch {
        return Err(ApiError::new(None, "the watch was closed early"));
    }
    Ok(())
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

/// The little that can be read of any object, even of one whose other metadata does not decode.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Identity {
    name: String,
    namespace: String,
    resource_version: String,
}

impl<'a> Event<'a> {
    /// An `ERROR` event is returned as an error.
    fn parse(json: &'a [u8]) -> Result<Self, ApiError> {
        let event: Self = serde_json::from_slice(json).map_err(|error| ApiError::unanswered(&error))?;
        if event.r#type == "ERROR" {
            return Err(ApiError::from_status(&serde_json::from_str(event.object.get()).unwrap_or_default()));
        }
        Ok(event)
    }

    fn identity(&self) -> Result<Identity, ApiError> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: Identity,
        }
        let envelope: Envelope =
            serde_json::from_str(self.object.get()).map_err(|error| ApiError::unanswered(&error))?;
        Ok(envelope.metadata)
    }
}

/// The time from a failure until the cache is current again.
struct Outage {
    /// When to list the kind, if its watch has not recovered by then.
    next_list: Instant,
}

struct Watcher {
    api: Api,
    decoder: SharedDecoder,
    kind: Kind,
    changes: Sender<Change>,
    /// Where the next watch starts; `None` when a list is needed.
    version: Option<String>,
    has_listed: bool,
    /// Whether the kind cannot be read, and is taken to have no objects.
    is_done_without: bool,
    /// How many lists and watches in a row have failed.
    failures: u32,
    outage: Option<Outage>,
}

impl Watcher {
    async fn send(&self, change: Change) {
        // The loop in `follow` ends when nobody listens.
        let _ = self.changes.send(change).await;
    }

    async fn tell_engine(&self, input: Input) {
        self.send(Change::Input(input)).await;
    }

    async fn list_and_watch(&mut self) -> Result<(), ApiError> {
        let is_list_due = self.outage.as_ref().is_some_and(|outage| Instant::now() >= outage.next_list);
        if self.version.is_none() || is_list_due {
            let outcome = self.list().await;
            self.put_off_list();
            outcome?;
        }
        let length = if self.outage.is_some() { self.api.limits.catch_up } else { self.api.limits.watch };
        let mut stream =
            Stream::open(&self.api, self.kind, self.version.as_deref().unwrap_or_default(), length).await?;
        self.is_done_without = false;
        while let Some(json) = stream.next_event().await? {
            self.handle(Event::parse(json)?).await?;
        }
        check_length(&self.api, &stream)?;
        self.failures = 0;
        self.end_outage().await;
        Ok(())
    }

    async fn known_objects(&self) -> KnownObjects {
        let (reply, answer) = oneshot::channel();
        self.send(Change::Relist(self.kind, reply)).await;
        answer.await.unwrap_or_default()
    }

    async fn list(&mut self) -> Result<(), ApiError> {
        let known = if self.has_listed { self.known_objects().await } else { KnownObjects::None };
        self.tell_engine(Input::Listing(self.kind)).await;
        let (objects, version) = self.decoder.list_reusing(&self.api, self.kind, "", &known).await?;
        self.tell_engine(Input::Listed(self.kind, objects)).await;
        self.version = Some(version);
        self.has_listed = true;
        Ok(())
    }

    fn put_off_list(&mut self) {
        if let Some(outage) = &mut self.outage {
            outage.next_list = Instant::now() + self.api.limits.relist;
        }
    }

    async fn handle(&mut self, event: Event<'_>) -> Result<(), ApiError> {
        let version = match event.r#type {
            "ADDED" | "MODIFIED" => {
                let (key, object) = self.decoder.decode(self.kind, event.object.get().as_bytes())?;
                let version = match object.version() {
                    Some(version) => version.to_string(),
                    None => event.identity()?.resource_version,
                };
                self.tell_engine(Input::Changed(self.kind, key, object)).await;
                version
            }
            "DELETED" => {
                let Identity { name, namespace, resource_version } = event.identity()?;
                if name.is_empty() {
                    return Err(ApiError::new(None, "the watch told of a deletion, and gave no name"));
                }
                let removed_at = resource_version.parse().unwrap_or(u64::MAX);
                self.tell_engine(Input::Removed(self.kind, Key::new(&namespace, &name), removed_at)).await;
                resource_version
            }
            "BOOKMARK" => {
                let version = event.identity()?.resource_version;
                self.end_outage().await;
                version
            }
            other => return Err(ApiError::new(None, format!("the watch sent an event of the unknown type {other}"))),
        };
        // A watch from no version would not tell of what was deleted meanwhile.
        if !version.is_empty() {
            self.version = Some(version);
        }
        Ok(())
    }

    async fn end_outage(&mut self) {
        if self.outage.take().is_some() {
            self.tell_engine(Input::Unwatched(self.kind, false)).await;
            self.send(Change::WatchProblem(self.kind, None)).await;
        }
    }

    /// Returns how long to pause.
    async fn handle_failure(&mut self, error: &ApiError) -> Duration {
        let kind = self.kind;
        let is_forbidden = error.code == Some(403);
        let is_missing = error.code == Some(404);
        if let Some(loss) = kind.loss_if_forbidden().filter(|_| is_forbidden) {
            if !self.is_done_without {
                let detail = format!("the role may not list them, so {loss}");
                match kind {
                    Kind::LimitRange => tracing::info!(detail, "not reading limit ranges"),
                    _ => tracing::info!(%kind, detail, "not reading storage capacity"),
                }
            }
            self.do_without().await;
            return FORBIDDEN_KIND_RETRY;
        }
        // A feature that cannot work must not stop the rest.
        if kind.is_optional() && (is_missing || is_forbidden && !self.has_listed) {
            if !self.is_done_without {
                let detail = "install its CRD and let the role list and watch it, or switch its feature off";
                tracing::error!(%error, %kind, detail, "cannot read a kind, and takes it to have no objects");
            }
            self.do_without().await;
            return OPTIONAL_KIND_RETRY;
        }

        if self.outage.is_none() {
            self.outage = Some(Outage { next_list: Instant::now() + self.api.limits.relist });
            self.tell_engine(Input::Unwatched(kind, true)).await;
        }
        match error.code {
            Some(410) => self.version = None,
            // A list would only add to the load.
            Some(429) => self.put_off_list(),
            _ => {}
        }
        // Versions expire in the ordinary course of things.
        let is_routine = error.code == Some(410) && self.failures == 0;
        if !is_routine {
            let hint = if is_missing { "; is its CRD installed?" } else { "" };
            self.send(Change::WatchProblem(kind, Some(format!("cannot watch {}: {error}{hint}", kind.plural())))).await;
        }
        let pause = self.api.limits.watch_pause * 2u32.pow(self.failures.min(MAX_DOUBLINGS));
        self.failures = self.failures.saturating_add(1);
        pause
    }

    async fn do_without(&mut self) {
        self.is_done_without = true;
        self.version = None;
        self.tell_engine(Input::Listed(self.kind, Vec::new())).await;
        self.end_outage().await;
    }
}
