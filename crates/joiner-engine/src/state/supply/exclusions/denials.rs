//! Works out what an authorisation policy forbids from the launches that it refused and allowed. `replies` and
//! `dry_runs` supply the evidence.
//!
//! Policies name families or sizes. A denial is blamed on the type's family, unless another type of that family has
//! launched: then on its size. Since a denial says nothing about other families, finding one that an allow-list names
//! takes one request for each family that is cheaper.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::Time;

/// After this many families were refused at one size, and nothing has launched, the size is the likelier cause.
const SUSPICIOUS: usize = 3;

#[derive(Clone, Default)]
pub struct Denials {
    size_separator: char,
    /// When the refusal of each type is forgotten.
    denied: BTreeMap<String, Time>,
    /// The type that was refused first, and so the one that is wanted most.
    first_denied: Option<String>,
    allowed: BTreeSet<String>,
    families: BTreeSet<String>,
    sizes: BTreeSet<String>,
    /// Until this time, each request names only types that are known to launch, or else a single one.
    pub(super) careful_until: Option<Time>,
}

impl Denials {
    pub fn new(size_separator: char) -> Self {
        Self { size_separator, ..Self::default() }
    }

    /// The family and the size of an instance type.
    fn parts<'a>(&self, instance_type: &'a str) -> (&'a str, &'a str) {
        instance_type.split_once(self.size_separator).unwrap_or((instance_type, ""))
    }

    pub fn deny(&mut self, instance_type: &str, until: Time) {
        // A type that launched before is refused now, so the policy is new and the old evidence is void.
        if self.allowed.contains(instance_type) {
            self.allowed.clear();
        }
        self.denied.insert(instance_type.into(), until);
        self.first_denied.get_or_insert_with(|| instance_type.into());
        self.infer();
    }

    pub fn allow(&mut self, instance_type: &str) {
        if self.careful_until.is_some() && self.allowed.insert(instance_type.into()) {
            self.denied.remove(instance_type);
            self.infer();
        }
    }

    fn infer(&mut self) {
        let (good_families, good_sizes): (BTreeSet<&str>, BTreeSet<&str>) =
            self.allowed.iter().map(|name| self.parts(name)).unzip();
        let denied = || self.denied.keys().map(|name| self.parts(name));
        let sizes: BTreeSet<&str> = denied()
            .filter(|(family, size)| good_families.contains(family) && !good_sizes.contains(size))
            .map(|(_, size)| size)
            .collect();
        let is_explained = |size: &str| sizes.contains(size);
        let families = denied()
            .filter(|(family, size)| !good_families.contains(family) && !is_explained(size))
            .map(|(family, _)| family.into())
            .collect();
        self.sizes = sizes.into_iter().map(Into::into).collect();
        self.families = families;
    }

    pub fn bars(&self, instance_type: &str) -> bool {
        let (family, size) = self.parts(instance_type);
        self.families.contains(family) || self.sizes.contains(size) || self.denied.contains_key(instance_type)
    }

    pub fn first_denied(&self) -> Option<&str> {
        self.first_denied.as_deref()
    }

    pub fn is_known_good(&self, instance_type: &str) -> bool {
        self.allowed.contains(instance_type)
    }

    /// The type whose dry run would best tell a rule on sizes from one on families, among types sorted by price.
    pub fn next_probe<'a>(&self, types: impl Iterator<Item = &'a str> + Clone) -> Option<&'a str> {
        let denials_of =
            |pick: &dyn Fn((&str, &str)) -> bool| self.denied.keys().filter(|name| pick(self.parts(name))).count();
        let good_sizes: BTreeSet<&str> = self.allowed.iter().map(|name| self.parts(name).1).collect();
        self.families.iter().find_map(|family| {
            let untried = types.clone().filter(|name| self.parts(name).0 == family && !self.denied.contains_key(*name));
            if !good_sizes.is_empty() {
                let is_confirmed = denials_of(&|(of, size)| of == family && good_sizes.contains(size)) > 0;
                return untried.filter(|_| !is_confirmed).find(|name| good_sizes.contains(self.parts(name).1));
            }
            let is_suspect =
                |size: &str| denials_of(&|(_, other)| other == size) >= SUSPICIOUS.min(self.families.len());
            let is_worth_it = denials_of(&|(of, _)| of == family) == 1
                && denials_of(&|(of, size)| of == family && is_suspect(size)) == 1;
            untried.filter(|_| is_worth_it).min_by_key(|name| denials_of(&|(_, size)| size == self.parts(name).1))
        })
    }

    pub fn nothing_launches(&self) -> bool {
        self.allowed.is_empty() && !self.denied.is_empty()
    }

    pub fn expire(&mut self, now: Time) {
        self.denied.retain(|_, until| *until > now);
        self.first_denied.take_if(|name| !self.denied.contains_key(name));
        if self.careful_until.is_some_and(|until| until <= now) {
            *self = Self::new(self.size_separator);
        }
        self.infer();
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.denied.values().copied().chain(self.careful_until).min()
    }

    /// What is barred, in as few names as possible.
    pub fn names(&self) -> Vec<String> {
        let singles = self
            .denied
            .keys()
            .filter(|name| !self.families.contains(self.parts(name).0) && !self.sizes.contains(self.parts(name).1));
        let patterns = self
            .families
            .iter()
            .map(|family| format!("{family}{}*", self.size_separator))
            .chain(self.sizes.iter().map(|size| format!("*{}{size}", self.size_separator)));
        patterns.chain(singles.cloned()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: [&str; 6] = ["large", "xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge"];

    /// Always asks for the largest size of the cheapest family left, with one probe between launches.
    fn calls_until_launch(allows: impl Fn(&str) -> bool) -> (usize, String) {
        let types: Vec<String> = (0..100).flat_map(|family| SIZES.map(|size| format!("f{family:02}.{size}"))).collect();
        let mut denials = Denials { careful_until: Some(Time(1)), ..Denials::new('.') };
        for calls in 1.. {
            let open = types.iter().filter(|name| !denials.bars(name));
            let wanted = open
                .min_by_key(|name| {
                    (denials.parts(name).0, 9 - SIZES.iter().position(|size| *size == denials.parts(name).1).unwrap())
                })
                .unwrap();
            if allows(wanted) {
                return (calls, wanted.clone());
            }
            denials.deny(wanted, Time(1));
            match denials.next_probe(types.iter().map(String::as_str)) {
                Some(probe) if allows(probe) => denials.allow(probe),
                Some(probe) => denials.deny(probe, Time(1)),
                None => {}
            }
        }
        unreachable!()
    }

    #[test]
    fn an_allow_list_costs_one_launch_for_each_cheaper_family() {
        assert_eq!(calls_until_launch(|name| name.starts_with("f40.")), (41, "f40.16xlarge".into()));
    }

    #[test]
    fn a_rule_on_sizes_is_not_blamed_on_families() {
        assert_eq!(
            calls_until_launch(|name| name.ends_with(".large") || name.ends_with(".xlarge")),
            (5, "f00.xlarge".into())
        );
    }

    #[test]
    fn a_rule_on_both_is_found() {
        let (calls, launched) = calls_until_launch(|name| name.starts_with("f1") && name.ends_with(".2xlarge"));
        assert!(calls < 30 && launched.ends_with(".2xlarge"), "{calls} calls for {launched}");
    }
}
