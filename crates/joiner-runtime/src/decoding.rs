//! Decodes the API server's objects straight into the model, for `watch` and `requests`. No object is ever left out.

use std::sync::{Arc, Mutex, PoisonError};

use joiner_model::{Decoder, Key, Kind, KnownObjects, Object};

use crate::{Api, ApiError};

/// One decoder for watches and replies alike, so that the pods of a workload share their spec wherever they came from.
#[derive(Clone, Default)]
pub struct SharedDecoder(Arc<Mutex<Decoder>>);

impl SharedDecoder {
    /// An object that does not decode becomes [`Object::Unreadable`]. This fails only if it has not even a name.
    pub fn decode(&self, kind: Kind, json: &[u8]) -> Result<(Key, Object), ApiError> {
        let decoded = self.0.lock().unwrap_or_else(PoisonError::into_inner).decode_or_mark(kind, json);
        decoded.ok_or_else(|| ApiError::new(None, format!("the API server sent a {kind} with no name")))
    }

    /// Returns the objects, and the version to watch from.
    pub async fn list(&self, api: &Api, kind: Kind, query: &str) -> Result<(Vec<(Key, Object)>, String), ApiError> {
        self.list_reusing(api, kind, query, &KnownObjects::None).await
    }

    /// Works like [`Self::list`], and keeps no second copy of what is `known`.
    pub async fn list_reusing(
        &self,
        api: &Api,
        kind: Kind,
        query: &str,
        known: &KnownObjects,
    ) -> Result<(Vec<(Key, Object)>, String), ApiError> {
        let mut objects = Vec::new();
        let each = |item: &str| {
            objects.push(known.reuse(self.decode(kind, item.as_bytes())?));
            Ok(())
        };
        let version = api.list(&Api::path(kind, None), query, each).await?;
        Ok((objects, version))
    }
}
