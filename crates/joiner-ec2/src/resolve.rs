//! From an EC2NodeClass to the subnets, groups, images and catalogue that it stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::nodeclass::{ClassSpec, ClassStatus, Family, GroupStatus, SubnetStatus, TagSelector};
use joiner_api::{Ec2NodeClass, Time};
use joiner_engine::cloud::Resolved;
use joiner_model::Catalog;

use crate::api::{AwsResult, Filter, Subnet, filter, tag_filter};
use crate::provider::{digest, hours};
use crate::{Provider, catalog, user_data};

pub fn tag_filters(tags: Option<&TagSelector>) -> Vec<Filter> {
    tags.iter().flat_map(|tags| &tags.0).map(|(key, value)| tag_filter(key, value)).collect()
}

/// A field that would change the machine, and that Joiner cannot honour. Ignoring it would launch the wrong thing.
pub fn unsupported(spec: &ClassSpec) -> Option<String> {
    let fields = [
        (!matches!(spec.family(), Family::AL2023 | Family::Custom), format!("the image family {:?}", spec.family())),
        (spec.capacity_reservation_selector_terms.is_some(), "spec.capacityReservationSelectorTerms".into()),
        (spec.placement_group_selector.is_some(), "spec.placementGroupSelector".into()),
        (spec.network_interfaces.as_ref().is_some_and(|list| !list.is_empty()), "spec.networkInterfaces".into()),
        (
            spec.cpu_options
                .as_ref()
                .is_some_and(|options| options.nested_virtualization.as_deref() == Some("enabled")),
            "spec.cpuOptions.nestedVirtualization".into(),
        ),
    ];
    fields
        .into_iter()
        .find(|(is_used, _)| *is_used)
        .map(|(_, field)| format!("Joiner does not support {field} yet; remove it, or leave this class to Karpenter"))
}

impl Provider {
    pub(crate) async fn resolve(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<Resolved> {
        let spec = &class.spec;
        let (region, subnets, security_groups, amis, profile) = futures::future::try_join5(
            self.region(now),
            self.subnets(spec),
            self.security_groups(spec),
            self.images(spec, now),
            self.ensure_profile(class, now),
        )
        .await?;
        let status = ClassStatus {
            subnets,
            security_groups,
            amis,
            instance_profile: profile.clone().unwrap_or_default(),
            ..ClassStatus::default()
        };
        let none = |is_empty: bool, reason, field: &str| is_empty.then(|| (reason, format!("{field} matches nothing")));
        let invalid = match (unsupported(spec), spec.reserved_tag(), user_data::check(spec)) {
            (Some(message), ..) => Some(("NotSupported", message)),
            (_, Some(key), _) => {
                Some(("TagValidationFailed", format!("the tag {key:?} in spec.tags is reserved; remove it")))
            }
            (.., Err(problem)) => Some(problem),
            _ => None,
        };
        if spec.family() == Family::AL2023 {
            self.cluster(now).await?;
        }
        let checks = vec![
            ("ValidationSucceeded", invalid),
            ("AMIsReady", none(status.amis.is_empty(), "AMINotFound", "spec.amiSelectorTerms")),
            ("SubnetsReady", none(status.subnets.is_empty(), "SubnetsNotFound", "spec.subnetSelectorTerms")),
            (
                "SecurityGroupsReady",
                none(status.security_groups.is_empty(), "SecurityGroupsNotFound", "spec.securityGroupSelectorTerms"),
            ),
            ("InstanceProfileReady", profile.err().map(|message| ("RoleNotFound", message))),
        ];

        let zones: BTreeMap<&String, &String> =
            status.subnets.iter().map(|subnet| (&subnet.zone, &subnet.zone_id)).collect();
        let needs: Vec<_> = status.amis.iter().map(|image| &image.requirements).collect();
        let inputs = digest(&(spec.drift_hash(""), zones, needs)).to_string();
        let catalog: Arc<Catalog> =
            match self.catalogs.get(&inputs, now).await.filter(|(basis, _)| Arc::ptr_eq(basis, &region)) {
                Some((_, known)) => known,
                None => Arc::new(catalog(&region, spec, Some(&status), self.settings.overheads)),
            };
        self.catalogs.put(&inputs, (region, catalog.clone()), now, hours(1) / 6).await;
        self.sweep_templates(class, now).await;
        Ok(Resolved { status, checks, hash: spec.drift_hash(&self.settings.ca_bundle), catalog })
    }

    async fn subnets(&self, spec: &ClassSpec) -> AwsResult<Vec<SubnetStatus>> {
        let mut found: BTreeMap<String, Subnet> = BTreeMap::new();
        for term in &spec.subnet_selector_terms {
            let filters =
                term.id.as_ref().map_or_else(|| tag_filters(term.tags.as_ref()), |id| vec![filter("subnet-id", id)]);
            if !filters.is_empty() {
                found.extend(self.aws.subnets(&filters).await?.into_iter().map(|subnet| (subnet.id.clone(), subnet)));
            }
        }
        let mut found: Vec<Subnet> = found.into_values().collect();
        found.sort_by_key(|subnet| -subnet.free_addresses);
        Ok(found
            .into_iter()
            .map(|subnet| SubnetStatus { id: subnet.id, zone: subnet.zone, zone_id: subnet.zone_id })
            .collect())
    }

    async fn security_groups(&self, spec: &ClassSpec) -> AwsResult<Vec<GroupStatus>> {
        let mut found: BTreeMap<String, String> = BTreeMap::new();
        for term in &spec.security_group_selector_terms {
            let filters = match (&term.id, &term.name) {
                (Some(id), _) => vec![filter("group-id", id)],
                (_, Some(name)) => vec![filter("group-name", name)],
                _ => tag_filters(term.tags.as_ref()),
            };
            if !filters.is_empty() {
                found.extend(self.aws.security_groups(&filters).await?);
            }
        }
        Ok(found.into_iter().map(|(id, name)| GroupStatus { id, name }).collect())
    }
}
