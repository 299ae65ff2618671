//! Reads what a Node's own fields say. A question that needs other objects belongs in `view`.

use joiner_api::keys;
use joiner_model::Node;

pub fn has_do_not_disrupt(node: &Node) -> bool {
    node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true")
}

/// The kubelet joins with this taint, and Joiner lifts it when it registers the node.
pub fn has_unregistered_taint(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == keys::UNREGISTERED_TAINT)
}
