//! The digests that are stored in annotations, and so must mean the same in every release.
//!
//! Each is a list of words and texts fed to FxHash. The list is written out here, because a derived `Hash` changes with
//! the compiler and with every new field. `tests/stored_names.rs` holds values that the first release wrote.

use std::hash::Hasher;

use joiner_api::{Operator, Requirement};
use rustc_hash::FxHasher;

use crate::{Pod, PodTerm, Resources, SchedulingSpec, Selector, Spread};

#[derive(Default)]
struct Digest(FxHasher);

impl Digest {
    fn word(&mut self, value: u64) {
        self.0.write_u64(value);
    }

    fn int32(&mut self, value: i32) {
        self.word(value.cast_unsigned().into());
    }

    fn int64(&mut self, value: i64) {
        self.word(value.cast_unsigned());
    }

    fn flag(&mut self, value: bool) {
        self.word(value.into());
    }

    fn text(&mut self, value: &str) {
        self.0.write(value.as_bytes());
        self.word(0xff);
    }

    fn list<I: IntoIterator<IntoIter: ExactSizeIterator>>(&mut self, items: I, feed: impl Fn(&mut Self, I::Item)) {
        let items = items.into_iter();
        self.word(items.len() as u64);
        for item in items {
            feed(self, item);
        }
    }

    fn texts(&mut self, values: &[String]) {
        self.list(values, |digest, value| digest.text(value));
    }

    fn requirements(&mut self, tests: &[Requirement]) {
        self.list(tests, |digest, test| {
            digest.text(&test.key);
            digest.word(match test.operator {
                Operator::In => 0,
                Operator::NotIn => 1,
                Operator::Exists => 2,
                Operator::DoesNotExist => 3,
                Operator::Gt => 4,
                Operator::Lt => 5,
                Operator::Gte => 6,
                Operator::Lte => 7,
            });
            digest.texts(&test.values);
            digest.list(test.min_values, |digest, count| digest.word(count as u64));
        });
    }

    fn selector(&mut self, selector: &Selector) {
        self.list(&selector.0, |digest, tests| digest.requirements(tests));
    }

    fn resources(&mut self, amounts: &Resources) {
        for amount in [amounts.cpu, amounts.memory, amounts.pods, amounts.storage] {
            self.int64(amount);
        }
        self.list(amounts.extended(), |digest, (name, amount)| {
            digest.text(name);
            digest.int64(*amount);
        });
    }

    fn spread(&mut self, spread: &Spread) {
        self.text(spread.alias.as_ref().unwrap_or(&spread.key));
        self.selector(&spread.selector);
        self.int32(spread.max_skew);
        self.int32(spread.min_domains);
        self.flag(spread.required);
        self.flag(spread.honor_affinity);
        self.flag(spread.honor_taints);
    }

    fn pod_term(&mut self, term: &PodTerm) {
        self.text(term.alias.as_ref().unwrap_or(&term.key));
        self.selector(&term.selector);
        self.texts(&term.namespaces);
        self.selector(&term.namespace_selector);
        self.list(term.weight, Self::int32);
    }

    fn spec(&mut self, spec: &SchedulingSpec) {
        self.text(&spec.namespace);
        self.resources(&spec.requests);
        self.int32(spec.priority);
        self.list(&spec.nodes.terms, |digest, term| digest.requirements(term));
        self.list(&spec.preferred_nodes, |digest, (weight, term)| {
            digest.int32(*weight);
            digest.requirements(term);
        });
        self.list(&spec.tolerations, |digest, toleration| {
            for part in [&toleration.key, &toleration.operator, &toleration.value, &toleration.effect] {
                digest.text(part);
            }
        });
        self.list(&spec.ports, |digest, port| {
            digest.text(&port.protocol);
            digest.int32(port.port);
            digest.text(&port.ip);
        });
        self.list(&spec.spreads, Self::spread);
        self.list(&spec.affinity, Self::pod_term);
        self.list(&spec.anti_affinity, Self::pod_term);
        self.flag(spec.critical);
        self.int64(spec.grace_seconds);
    }
}

/// The key of a pod in the annotation `joiner.dev/pods`.
pub(crate) fn of_pod(pod: &Pod) -> u32 {
    let mut digest = Digest::default();
    digest.spec(&pod.spec);
    digest.list(&*pod.labels, |digest, (key, value)| {
        digest.text(key);
        digest.text(value);
    });
    digest.texts(&pod.volumes);
    let whole = digest.0.finish();
    (whole ^ (whole >> 32)) as u32
}

/// The `basis` of a class's annotation `joiner.dev/learned`, from its drift hash and the IDs of its images.
pub fn of_class(drift_hash: &str, images: &[String]) -> String {
    let mut digest = Digest::default();
    digest.text(drift_hash);
    digest.texts(images);
    format!("{:x}", digest.0.finish())
}
