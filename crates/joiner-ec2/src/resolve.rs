//! From an EC2NodeClass to the subnets, groups, images and catalogue that it stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join, join4};
use joiner_api::nodeclass::{ClassSpec, ClassStatus, GroupStatus, SubnetStatus, TagSelector};
use joiner_api::{Ec2NodeClass, Time};
use joiner_engine::cloud::{Cause, Resolved};
use joiner_model::Catalog;

use crate::api::{AwsError, AwsResult, Filter, PlacementGroup, Subnet, tag_filter};
use crate::capacity::Findings;
use crate::errors::cloud_error;
use crate::provider::{digest, hours};
use crate::validate::{Flaw, Validation, idle_settings, tag_flaw};
use crate::{Provider, Region, catalog};

pub fn tag_filters(tags: Option<&TagSelector>) -> Vec<Filter> {
    tags.iter().flat_map(|tags| &tags.0).map(|(key, value)| tag_filter(key, value)).collect()
}

/// The same for as long as the class's spec is.
fn edition(class: &Ec2NodeClass) -> String {
    format!("{}/{}", class.metadata.uid, class.metadata.generation)
}

fn may_pass(error: &AwsError) -> bool {
    cloud_error(error.clone()).failure.cause == Cause::Transient
}

/// The lookups that failed, and whose last answers stand in.
#[derive(Default)]
struct Failures(Vec<AwsError>);

impl Failures {
    /// The new answer, or else the last one. With neither, the class cannot be resolved yet.
    fn or_last<T>(&mut self, result: AwsResult<T>, last: Option<T>) -> AwsResult<T> {
        match (result, last) {
            (Ok(found), _) => Ok(found),
            (Err(error), None) => Err(error),
            (Err(error), Some(last)) => {
                self.0.push(error);
                Ok(last)
            }
        }
    }

    /// With no answer at all, a refusal that will not pass makes the class unready, for `reason`.
    fn or_flaw<T>(
        &mut self,
        result: AwsResult<Result<T, Flaw>>,
        last: Option<T>,
        reason: &'static str,
    ) -> AwsResult<Result<T, Flaw>> {
        match self.or_last(result, last.map(Ok)) {
            Err(error) if !may_pass(&error) => Ok(Err((reason, error.to_string()))),
            other => other,
        }
    }

    /// Without the messages, which can differ from one try to the next.
    fn problem(&self) -> Option<String> {
        let all: Vec<String> =
            self.0.iter().map(|error| format!("{} failed with {}", error.action, error.code)).collect();
        (!all.is_empty()).then(|| format!("{}, so what was last found is used", all.join(" and ")))
    }
}

fn unless_empty<T>(all: Vec<T>) -> Option<Vec<T>> {
    Some(all).filter(|all| !all.is_empty())
}

impl Provider {
    pub(crate) async fn resolve(&self, class: &Ec2NodeClass, pool: Option<&str>, now: Time) -> AwsResult<Resolved> {
        let spec = &class.spec;
        self.recall_cluster(class, now).await;
        // All at once, so that services that hang cost one timeout and not their sum.
        let ((priced, subnets, security_groups, cluster), (images, profile, reservations, group)) = join(
            join4(
                self.priced_region(now),
                self.subnets(class, now),
                self.security_groups(spec),
                self.refresh_cluster_for(spec, now),
            ),
            join4(
                self.images(spec, &edition(class), now),
                self.ensure_profile(class, now),
                self.reservations(spec, now),
                self.placement_group(spec),
            ),
        )
        .await;
        let priced = priced?;
        // The status has no counts of addresses or of reserved room. While the engine has those from an earlier answer,
        // it is better off keeping that answer.
        let count_errors = [subnets.as_ref().err(), reservations.as_ref().err()];
        if let Some(error) = count_errors.into_iter().flatten().find(|error| may_pass(error))
            && self.findings.get(&edition(class), now).await.is_some()
        {
            return Err(error.clone());
        }
        let (last, last_group) = self.last_findings(class, now).await;
        let mut failures = Failures::default();
        let uncounted = |subnet: SubnetStatus| Subnet {
            id: subnet.id,
            zone: subnet.zone,
            zone_id: subnet.zone_id,
            free_addresses: 0,
        };
        let subnets = failures.or_last(subnets, unless_empty(last.subnets.into_iter().map(uncounted).collect()))?;
        let security_groups = failures.or_last(security_groups, unless_empty(last.security_groups))?;
        let images = failures.or_flaw(images, unless_empty(last.amis), "AMINotFound")?;
        let last_profile = Some(last.instance_profile).filter(|name| !name.is_empty()).or(self.stored_profile(class));
        let profile = failures.or_flaw(profile, last_profile, "InstanceProfileCreationFailed")?;
        let (capacity_reservations, stocks): (Vec<_>, Vec<_>) = failures.or_last(
            reservations.map(|found| found.into_iter().unzip()),
            Some((last.capacity_reservations, Vec::new())),
        )?;
        let group = match failures.or_flaw(group.map(Ok), last_group.map(Some), "PlacementGroupResolutionFailed")? {
            Ok(None) if spec.placement_group_selector.is_some() => {
                Err(("PlacementGroupNotFound", "spec.placementGroupSelector matches nothing".into()))
            }
            other => other,
        };
        // Nodes do not drift by what EKS says, so its failure leaves the answer fit to judge them.
        let is_stale = !failures.0.is_empty();
        let cluster = failures.or_flaw(cluster.map(Ok), None, "ClusterCIDRResolutionFailed")?;
        failures.0.extend(cluster.clone().unwrap_or_default());
        let listed = |subnet: &Subnet| SubnetStatus {
            id: subnet.id.clone(),
            zone: subnet.zone.clone(),
            zone_id: subnet.zone_id.clone(),
        };
        let status = ClassStatus {
            subnets: subnets.iter().map(listed).collect(),
            security_groups,
            amis: images.clone().unwrap_or_default(),
            capacity_reservations,
            instance_profile: profile.clone().unwrap_or_default(),
            ..ClassStatus::default()
        };
        let none = |is_empty: bool, reason, field: &str| is_empty.then(|| (reason, format!("{field} matches nothing")));
        let mut checks = vec![
            ("AMIsReady", images.err()),
            ("SubnetsReady", none(status.subnets.is_empty(), "SubnetsNotFound", "spec.subnetSelectorTerms")),
            (
                "SecurityGroupsReady",
                none(status.security_groups.is_empty(), "SecurityGroupsNotFound", "spec.securityGroupSelectorTerms"),
            ),
            ("InstanceProfileReady", profile.err()),
            ("PlacementGroupReady", group.clone().err()),
        ];
        checks.extend((!self.settings.ignores_reservations).then_some(("CapacityReservationsReady", None)));
        let group = group.unwrap_or_default();
        self.findings.put(&edition(class), (status.clone(), group.clone()), now, hours(24)).await;
        let catalog = self.catalog(priced.region, spec, Findings { status: &status, group: group.as_ref() }, now).await;

        let unready = checks
            .iter()
            .find(|(_, flaw)| flaw.is_some())
            .map(|(kind, _)| ("DependenciesNotReady", format!("{kind} is False")));
        let validation = match cluster.err().or(unready).or(tag_flaw(spec)) {
            Some(flaw) => Validation { flaw: Some(flaw), ..Validation::default() },
            None => self.validate(&Ec2NodeClass { status: status.clone(), ..class.clone() }, &catalog, pool, now).await,
        };
        checks.push(("ValidationSucceeded", validation.flaw));
        self.sweep_templates(class, now).await;
        // In an IPv6 cluster only the node itself needs an IPv4 address.
        let is_ipv6 = self.is_ipv6().await;
        let room = |subnet: Subnet| {
            (subnet.id, if is_ipv6 { subnet.free_addresses.saturating_mul(1000) } else { subnet.free_addresses })
        };
        Ok(Resolved {
            checks,
            hash: spec.drift_hash(&self.settings.ca_bundle),
            catalog,
            addresses: subnets.into_iter().map(room).collect(),
            reservations: status.capacity_reservations.iter().map(|each| each.id.clone()).zip(stocks).collect(),
            placement_group: group.map(|group| group.id),
            is_stale,
            notes: idle_settings(spec),
            lookup_problem: failures.problem(),
            dry_run_problem: validation.dry_run_problem,
            cluster_record: self.cluster_record(class).await,
            price_problem: priced.problem,
            user_data_bytes: validation.user_data_bytes,
            status,
        })
    }

    /// What this process last found for this spec; or else what the class's status says, if that is for this spec.
    pub(crate) async fn last_findings(&self, class: &Ec2NodeClass, now: Time) -> (ClassStatus, Option<PlacementGroup>) {
        let images_ready = class.status.conditions.get("AMIsReady");
        let is_current = images_ready.is_some_and(|ready| ready.observed_generation == class.metadata.generation);
        let stored = || (if is_current { class.status.clone() } else { ClassStatus::default() }, None);
        self.findings.get(&edition(class), now).await.unwrap_or_else(stored)
    }

    /// Classes that launch alike share one.
    async fn catalog(&self, region: Arc<Region>, spec: &ClassSpec, findings: Findings<'_>, now: Time) -> Arc<Catalog> {
        let status = findings.status;
        let zones: BTreeMap<&String, &String> =
            status.subnets.iter().map(|subnet| (&subnet.zone, &subnet.zone_id)).collect();
        let launch_spec: Vec<_> = status.amis.iter().map(|image| &image.requirements).collect();
        let machine = ClassSpec { user_data: None, tags: None, role: None, instance_profile: None, ..spec.clone() };
        let inputs =
            digest(&(machine.drift_hash(""), zones, launch_spec, &status.capacity_reservations, findings.group))
                .to_string();
        let catalog = match self.catalogs.get(&inputs, now).await.filter(|(basis, _)| Arc::ptr_eq(basis, &region)) {
            Some((_, known)) => known,
            None => Arc::new(catalog(&region, spec, Some(findings), self.settings.overheads)),
        };
        self.catalogs.put(&inputs, (region, catalog), now, hours(1) / 6).await.1
    }

    /// Those with the most free addresses come first.
    async fn subnets(&self, class: &Ec2NodeClass, now: Time) -> AwsResult<Vec<Subnet>> {
        if let Some(known) = self.subnets.get(&edition(class), now).await {
            return Ok(known);
        }
        let terms = &class.spec.subnet_selector_terms;
        let by_tags = terms.iter().filter(|term| term.id.is_none()).map(|term| tag_filters(term.tags.as_ref()));
        let mut found: BTreeMap<String, Subnet> = BTreeMap::new();
        for filters in queries([("subnet-id", terms.iter().filter_map(|term| term.id.clone()).collect())], by_tags) {
            found.extend(self.aws.subnets(&filters).await?.into_iter().map(|subnet| (subnet.id.clone(), subnet)));
        }
        let mut found: Vec<Subnet> = found.into_values().collect();
        found.sort_by_key(|subnet| -subnet.free_addresses);
        Ok(self.subnets.put(&edition(class), found, now, self.settings.subnet_interval).await)
    }

    async fn security_groups(&self, spec: &ClassSpec) -> AwsResult<Vec<GroupStatus>> {
        let (terms, unnamed) = (&spec.security_group_selector_terms, || {
            spec.security_group_selector_terms.iter().filter(|term| term.id.is_none())
        });
        let lists = [
            ("group-id", terms.iter().filter_map(|term| term.id.clone()).collect()),
            ("group-name", unnamed().filter_map(|term| term.name.clone()).collect()),
        ];
        let mut found: BTreeMap<String, String> = BTreeMap::new();
        for filters in
            queries(lists, unnamed().filter(|term| term.name.is_none()).map(|term| tag_filters(term.tags.as_ref())))
        {
            found.extend(self.aws.security_groups(&filters).await?);
        }
        Ok(found.into_iter().map(|(id, name)| GroupStatus { id, name }).collect())
    }
}

/// One request for each list and each set of tags. One with no filter would match everything, and is left out.
fn queries<const N: usize>(
    lists: [(&str, Vec<String>); N],
    by_tags: impl Iterator<Item = Vec<Filter>>,
) -> Vec<Vec<Filter>> {
    let lists =
        lists.into_iter().filter(|(_, values)| !values.is_empty()).map(|(name, values)| vec![(name.into(), values)]);
    lists.chain(by_tags).filter(|filters| !filters.is_empty()).collect()
}
