//! Keeps a list from doubling the memory of a large cluster. Most of what it brings is known already.

use std::sync::Arc;

use joiner_api::NodeClaim;
use rustc_hash::FxHashMap;

use crate::{Key, Node, Object, Pod};

/// The objects that were known when a list began. Only the numerous kinds are kept.
#[derive(Default)]
pub enum KnownObjects {
    #[default]
    None,
    Pods(FxHashMap<Key, Arc<Pod>>),
    Nodes(FxHashMap<Key, Arc<Node>>),
    Claims(FxHashMap<Key, Arc<NodeClaim>>),
}

impl KnownObjects {
    /// Returns the known copy of a listed object if that has the same version, and otherwise the listed one.
    pub fn reuse(&self, (key, listed): (Key, Object)) -> (Key, Object) {
        let known = match self {
            Self::None => None,
            Self::Pods(pods) => pods.get_key_value(&key).map(|(key, pod)| (key, Object::Pod(pod.clone()))),
            Self::Nodes(nodes) => nodes.get_key_value(&key).map(|(key, node)| (key, Object::Node(node.clone()))),
            Self::Claims(claims) => claims.get_key_value(&key).map(|(key, claim)| (key, Object::Claim(claim.clone()))),
        };
        match known {
            Some((key, known)) if known.version().is_some() && known.version() == listed.version() => {
                (key.clone(), known)
            }
            _ => (key, listed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(version: &str) -> Arc<Pod> {
        Arc::new(Pod { key: "default/web".into(), resource_version: version.into(), ..Pod::default() })
    }

    #[test]
    fn only_a_copy_of_the_same_version_is_used_again() {
        for (stored, listed, is_reused) in [("7", "7", true), ("7", "8", false), ("7", "6", false), ("", "", false)] {
            let (stored, listed) = (pod(stored), pod(listed));
            let known = KnownObjects::Pods([(stored.key.clone(), stored.clone())].into_iter().collect());
            let (_, Object::Pod(kept)) = known.reuse((listed.key.clone(), Object::Pod(listed.clone()))) else {
                panic!()
            };
            assert!(Arc::ptr_eq(&kept, if is_reused { &stored } else { &listed }));
        }
    }
}
