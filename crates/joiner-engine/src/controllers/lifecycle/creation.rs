//! Has the API server store a draft that `actions::drafts` has made. A pool whose drafts are rejected is paused.

use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::{Kind, Object, Resources};

use crate::actions::observe::store_object;
use crate::outbox::Outbox;
use crate::outbox::pending::{ObjectVersion, WritePurpose};
use crate::protocol::{KubeCall, KubeReply, NewClaim};
use crate::report::{Report, some_of};
use crate::state::State;

pub fn create_claim(draft: &Arc<NodeClaim>, out: &mut Outbox) {
    let call = KubeCall::CreateClaim(NewClaim(draft.clone()));
    out.write(
        ObjectVersion::of(Kind::NodeClaim, &draft.metadata),
        call,
        WritePurpose::CreateClaim { draft: draft.clone() },
    );
}

pub fn on_reply(draft: &NodeClaim, reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    match reply {
        KubeReply::Done(created) if matches!(created[..], [(_, Object::Unreadable(_))]) => {
            rest_pool(draft.pool(), "the NodeClaims that it creates cannot be read back", state, out);
        }
        KubeReply::Done(_) => {
            let types = draft
                .spec
                .requirements
                .iter()
                .filter(|test| test.key == keys::INSTANCE_TYPE)
                .flat_map(|test| &test.values);
            let report = Report::info("created nodeclaim").about_claim(draft).field("instance-types", some_of(types));
            out.emit(report.field("requests", Resources::from(&draft.spec.resources.requests)));
        }
        KubeReply::Rejected { code: 400 | 422, message } => {
            rest_pool(draft.pool(), message, state, out);
            store_object(Kind::NodeClaim, &(&draft.metadata).into(), None, state, out);
        }
        // Any other refusal may pass, or hide an earlier try that worked.
        _ => {}
    }
}

fn rest_pool(pool: &str, message: &str, state: &mut State, out: &mut Outbox) {
    state.supply.pool_mut(pool).exclusions.rest_pool(state.now, "NodeClaimRejected", message);
    out.exclusions_changed(pool);
}
