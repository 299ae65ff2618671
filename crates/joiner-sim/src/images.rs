//! Changes the image that new nodes get, and makes the pods on a bad one fail. An image's ID says what is wrong with it.

use std::time::Duration;

use joiner_api::Ec2NodeClass;
use joiner_api::aws::AWS;
use joiner_model::{Key, Kind, Object, Pod};
use serde_json::json;

use crate::events::Event;
use crate::world::World;

/// The kubelet's pause before a restart doubles up to the second of these.
const CRASH_BACKOFF: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(300));

/// What becomes of every pod on an image whose nodes turn Ready all the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImageFault {
    /// Each is Ready for a moment after every start.
    PodsCrash,
    /// Each is Ready for minutes between its crashes, as with a leak of memory.
    PodsCrashSlowly,
    PodsStayUnready,
}

impl ImageFault {
    const ALL: [Self; 3] = [Self::PodsCrash, Self::PodsCrashSlowly, Self::PodsStayUnready];

    fn suffix(self) -> &'static str {
        match self {
            Self::PodsCrash => "-crashing",
            Self::PodsCrashSlowly => "-leaking",
            Self::PodsStayUnready => "-unready",
        }
    }

    /// How long after each start a pod crashes.
    fn time_to_crash(self) -> Option<Duration> {
        match self {
            Self::PodsCrash => Some(Duration::from_secs(5)),
            Self::PodsCrashSlowly => Some(Duration::from_secs(240)),
            Self::PodsStayUnready => None,
        }
    }

    pub fn of(image: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|fault| image.ends_with(fault.suffix()))
    }
}

impl World {
    /// The end of the IDs of the images that are released now.
    fn release(&self, fault: Option<ImageFault>) -> String {
        format!("-{}{}", self.elapsed().as_secs(), fault.map_or("", ImageFault::suffix))
    }

    /// Edits every class to name a new image.
    pub fn pin_new_image(&mut self, fault: Option<ImageFault>) {
        for key in self.store.keys(Kind::NodeClass(&AWS)) {
            let Some(Object::Class(class)) = self.store.get(Kind::NodeClass(&AWS), &key) else { continue };
            let Ok(Ec2NodeClass { spec, .. }) = class.to_typed() else { continue };
            let before = json!({"spec": {"amiFamily": spec.ami_family, "amiSelectorTerms": spec.ami_selector_terms}});
            self.image_reverts.insert(key.clone(), before);
            let ids = ["x86_64", "arm64"].map(|arch| json!({"id": format!("ami-{arch}{}", self.release(fault))}));
            let patch = json!({"spec": {"amiFamily": spec.family(), "amiSelectorTerms": ids}});
            self.store.edit(Kind::NodeClass(&AWS), &key, &patch);
        }
    }

    pub fn revert_image(&mut self) {
        for (key, patch) in std::mem::take(&mut self.image_reverts) {
            self.store.edit(Kind::NodeClass(&AWS), &key, &patch);
        }
    }

    pub fn publish_image(&mut self, fault: Option<ImageFault>) {
        let release = self.release(fault);
        self.aws.account().releases.push(release);
    }

    /// Whether the status of some class has this image.
    pub fn is_named_by_a_class(&self, image: &str) -> bool {
        let names_it = |object: &Object| match object {
            Object::Class(class) => json!(class.status.resolved).to_string().contains(image),
            _ => false,
        };
        self.store.all(Kind::NodeClass(&AWS)).any(|(_, class)| names_it(class))
    }

    pub fn image_fault_of(&self, node: &str) -> Option<ImageFault> {
        let node = self.store.node(&node.into())?;
        ImageFault::of(&self.aws.image_of((AWS.instance_id)(&node.provider_id))?)
    }

    /// Returns a pod that is starting as its node's image leaves it.
    pub fn start_on_image(&mut self, pod: Pod) -> Pod {
        let Some(fault) = pod.node.as_deref().and_then(|node| self.image_fault_of(node)) else { return pod };
        self.outcome.figures.pods_on_bad_image += usize::from(!pod.belongs_to_node());
        if let Some(time) = fault.time_to_crash() {
            self.after(time, Event::PodCrashes(pod.key.clone(), pod.uid.clone()));
        }
        Pod { unready: pod.unready || fault == ImageFault::PodsStayUnready, ..pod }
    }

    pub fn crash_pod(&mut self, key: &Key, uid: &str) {
        let Some(pod) = self.live_pod(key, uid) else { return };
        self.store.put_pod(Pod { unready: true, ..Pod::clone(&pod) });
        let pause = (CRASH_BACKOFF.0 * (1 << pod.restarts.min(5))).min(CRASH_BACKOFF.1);
        self.after(pause, Event::PodRestarts(key.clone(), uid.into()));
    }

    pub fn restart_pod(&mut self, key: &Key, uid: &str) {
        let Some(pod) = self.live_pod(key, uid).filter(|pod| pod.deleted.is_none()) else { return };
        self.store.put_pod(Pod { unready: false, restarts: pod.restarts.saturating_add(1), ..Pod::clone(&pod) });
        if let Some(time) = pod.node.as_deref().and_then(|node| self.image_fault_of(node)?.time_to_crash()) {
            self.after(time, Event::PodCrashes(key.clone(), uid.into()));
        }
    }
}
