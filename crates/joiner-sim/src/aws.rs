//! Make-believe AWS: every selector finds something, and every launch works unless it is told not to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use joiner_api::{Labels, Time};
use joiner_ec2::api::*;
use joiner_ec2::{Region, TypeFacts};
use joiner_model::Market;
use serde_json::json;

const SHUTDOWN: Duration = Duration::from_secs(3);
/// How long EC2 goes on listing a terminated instance.
const AFTERLIFE: Duration = Duration::from_secs(3600);

/// In patterns, `*` stands for any text.
#[derive(Clone, Debug, Default)]
pub struct Troubles {
    /// Patterns of `type/zone/capacity-type` that have no capacity.
    pub sold_out: Vec<String>,
    /// Patterns of types that a policy denies.
    pub denied: Vec<String>,
    /// If not empty, patterns of the only types that a policy allows.
    pub allowed: Vec<String>,
    /// One denied type fails a whole request, and every type in it is blamed.
    pub denies_vaguely: bool,
    /// The most spot instances that the account may have.
    pub spot_quota: Option<usize>,
    /// How long a new instance is missing from lists.
    pub invisible_for: Duration,
    pub is_down: bool,
}

fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == text,
        Some((head, tail)) => text
            .strip_prefix(head)
            .is_some_and(|rest| (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|rest| matches(tail, rest)))),
    }
}

impl Troubles {
    fn denies(&self, instance_type: &str) -> bool {
        let is_in = |patterns: &[String]| patterns.iter().any(|pattern| matches(pattern, instance_type));
        is_in(&self.denied) || !self.allowed.is_empty() && !is_in(&self.allowed)
    }
}

#[derive(Clone)]
pub struct FakeInstance {
    pub facts: InstanceFacts,
    pub user_data: String,
    pub price: f64,
    pub token: String,
    visible_from: Time,
    pub stopped: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Account {
    /// `None` follows the real clock.
    pub now: Option<Time>,
    pub troubles: Troubles,
    pub instances: BTreeMap<String, FakeInstance>,
    /// IDs launched and terminated since these were last taken.
    pub launched: Vec<String>,
    pub terminated: Vec<String>,
    /// The chances of throttling and of a lost answer.
    pub flakiness: Option<(fastrand::Rng, f64, f64)>,
    pub forgets_tokens: bool,
    pub templates: BTreeMap<String, (LaunchTemplate, Time)>,
    pub profiles: BTreeMap<String, (String, Vec<String>)>,
    fleets: BTreeMap<String, (Fleet, FleetReply)>,
    id_prefix: &'static str,
    serial: u64,
}

pub struct FakeAws {
    region: Arc<Region>,
    account: Mutex<Account>,
}

/// A zone and a price, a template's name, and the choice.
type Priced<'a> = ((&'a str, f64), &'a String, &'a Override);

fn refusal(action: &'static str, code: &str, message: &str) -> AwsError {
    AwsError { action, code: code.into(), message: message.into(), is_doubtful: code == "NoAnswer" }
}

const DENIAL: &str = "not authorized to perform: ec2:RunInstances with an explicit deny in a service control policy";

fn has_tags(tags: &Labels, filters: &[Filter]) -> bool {
    filters.iter().all(|(name, values)| match name.strip_prefix("tag:") {
        Some(key) => tags.get(key).is_some_and(|value| values.contains(value)),
        None => name != "tag-key" || values.iter().any(|key| tags.contains_key(key)),
    })
}

impl Account {
    fn now(&self) -> Time {
        self.now.unwrap_or_else(Time::now)
    }

    pub fn add_instance(&mut self, mut facts: InstanceFacts, user_data: String, price: f64, token: String) -> String {
        self.serial += 1;
        let (id, now) = (format!("{}{:05x}", self.id_prefix, self.serial), self.now());
        (facts.id, facts.launched) = (id.clone(), Some(now));
        self.instances.insert(
            id.clone(),
            FakeInstance {
                facts,
                user_data,
                price,
                token,
                visible_from: now + self.troubles.invisible_for,
                stopped: None,
            },
        );
        id
    }

    pub fn live(&self) -> impl Iterator<Item = &FakeInstance> {
        self.instances.values().filter(|instance| instance.stopped.is_none())
    }
}

impl FakeAws {
    /// Instance IDs count up from `first_serial`.
    pub fn new(region: Arc<Region>, id_prefix: &'static str, first_serial: u64) -> Self {
        Self { region, account: Mutex::new(Account { id_prefix, serial: first_serial, ..Account::default() }) }
    }

    pub(crate) fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// The instances that are running, each with its user data in base64.
    pub fn running(&self) -> Vec<(InstanceFacts, String)> {
        self.account().live().map(|instance| (instance.facts.clone(), instance.user_data.clone())).collect()
    }

    /// Brings back an instance of an earlier process.
    pub fn restore(&self, facts: InstanceFacts) {
        let instance = FakeInstance {
            facts,
            user_data: String::new(),
            price: 0.0,
            token: String::new(),
            visible_from: Time(0),
            stopped: None,
        };
        self.account().instances.insert(instance.facts.id.clone(), instance);
    }

    fn call<T>(&self, action: &'static str, work: impl FnOnce(&mut Account) -> AwsResult<T>) -> AwsResult<T> {
        let mut account = self.account();
        let (is_throttled, is_lost) = account
            .flakiness
            .as_mut()
            .map_or((false, false), |(dice, throttle, loss)| (dice.f64() < *throttle, dice.f64() < *loss));
        if account.troubles.is_down {
            return Err(refusal(action, "NoAnswer", "connection refused"));
        }
        if is_throttled {
            return Err(refusal(action, "RequestLimitExceeded", "request limit exceeded"));
        }
        let result = work(&mut account);
        if is_lost { Err(refusal(action, "NoAnswer", "connection reset")) } else { result }
    }

    fn price(&self, choice: &Override, market: Market) -> Option<(&str, f64)> {
        let zone =
            self.region.zones.iter().position(|zone| choice.subnet.strip_prefix("subnet-") == Some(&zone.name))?;
        let facts = self.region.types.iter().find(|facts| facts.name == choice.instance_type)?;
        Some((
            &self.region.zones[zone].name,
            if market == Market::Spot { *facts.spot.get(&zone)? } else { facts.price? },
        ))
    }

    /// Spreads the fleet over the cheapest choices that have capacity.
    fn launch(&self, account: &mut Account, fleet: &Fleet) -> FleetReply {
        let all =
            fleet.overrides.iter().flat_map(|(template, choices)| choices.iter().map(move |choice| (template, choice)));
        let mut priced: Vec<_> =
            all.filter_map(|(template, choice)| Some((self.price(choice, fleet.market)?, template, choice))).collect();
        priced.sort_by(|a, b| a.0.1.total_cmp(&b.0.1));
        let (troubles, mut reply) = (account.troubles.clone(), FleetReply::default());
        let error =
            |choice: &Override, code: &str, message: &str| (Some(choice.clone()), code.to_owned(), message.to_owned());
        if troubles.denies_vaguely && priced.iter().any(|(.., choice)| troubles.denies(&choice.instance_type)) {
            reply.errors = priced.iter().map(|(.., choice)| error(choice, "UnauthorizedOperation", DENIAL)).collect();
            return reply;
        }
        for tied in priced.chunk_by(|a, b| a.0.1 == b.0.1) {
            if let Some((.., choice)) = tied.iter().find(|(.., choice)| troubles.denies(&choice.instance_type)) {
                reply.errors.push(error(choice, "UnauthorizedOperation", DENIAL));
                break;
            }
            let is_sold_out = |zone: &str, choice: &Override| {
                troubles.sold_out.iter().any(|pattern| {
                    matches(pattern, &format!("{}/{zone}/{}", choice.instance_type, fleet.market.label()))
                })
            };
            let (sold_out, usable): (Vec<Priced>, Vec<Priced>) =
                tied.iter().copied().partition(|((zone, _), _, choice)| is_sold_out(zone, choice));
            reply.errors.extend(
                sold_out
                    .iter()
                    .map(|(.., choice)| error(choice, "InsufficientInstanceCapacity", "there is no capacity")),
            );
            let is_spot = fleet.market == Market::Spot;
            for ((zone, price), template, choice) in
                usable.iter().cycle().skip(account.serial as usize % usable.len().max(1)).take(fleet.count)
            {
                if is_spot
                    && troubles
                        .spot_quota
                        .is_some_and(|most| account.live().filter(|each| each.facts.is_spot).count() >= most)
                {
                    reply.errors.push(error(
                        choice,
                        "MaxSpotInstanceCountExceeded",
                        "max spot instance count exceeded",
                    ));
                    break;
                }
                let template = account.templates[*template].0.clone();
                let facts = InstanceFacts {
                    instance_type: choice.instance_type.clone(),
                    zone: zone.to_string(),
                    subnet: choice.subnet.clone(),
                    image: template.image,
                    security_groups: template.security_groups,
                    is_spot,
                    tags: fleet.tags.clone(),
                    ..InstanceFacts::default()
                };
                let id = account.add_instance(facts, template.user_data, *price, fleet.token.clone());
                account.launched.push(id.clone());
                reply.instances.push((id, (*choice).clone()));
            }
            if !usable.is_empty() {
                break;
            }
        }
        reply
    }
}

#[async_trait]
impl Aws for FakeAws {
    async fn instance_types(&self) -> AwsResult<Vec<TypeFacts>> {
        let bare =
            |facts: &TypeFacts| TypeFacts { zones: Vec::new(), price: None, spot: BTreeMap::new(), ..facts.clone() };
        self.call("DescribeInstanceTypes", |_| Ok(self.region.types.iter().map(bare).collect()))
    }

    async fn offerings(&self) -> AwsResult<Vec<(String, String)>> {
        Ok(self
            .region
            .types
            .iter()
            .flat_map(|facts| {
                facts.zones.iter().map(|zone| (facts.name.clone(), self.region.zones[*zone].name.clone()))
            })
            .collect())
    }

    async fn products(&self, attributes: &[(&str, &str)]) -> AwsResult<Vec<String>> {
        let product = |facts: &TypeFacts| {
            let terms = json!({"OnDemand": {"term": {"priceDimensions": {"rate": {"pricePerUnit": {"USD": facts.price?.to_string()}}}}}});
            Some(json!({"product": {"attributes": {"instanceType": facts.name}}, "terms": terms}).to_string())
        };
        Ok(self
            .region
            .types
            .iter()
            .filter(|facts| facts.name.contains("metal") == attributes.contains(&("tenancy", "Dedicated")))
            .filter_map(product)
            .collect())
    }

    async fn spot_prices(&self) -> AwsResult<Vec<(String, String, f64)>> {
        let rows =
            self.region.types.iter().flat_map(|facts| facts.spot.iter().map(move |(zone, price)| (facts, zone, price)));
        Ok(rows
            .filter_map(|(facts, zone, price)| {
                Some((facts.name.clone(), self.region.zones.get(*zone)?.name.clone(), *price))
            })
            .collect())
    }

    async fn subnets(&self, _: &[Filter]) -> AwsResult<Vec<Subnet>> {
        let subnet = |zone: &joiner_model::Zone| Subnet {
            id: format!("subnet-{}", zone.name),
            zone: zone.name.clone(),
            zone_id: zone.id.clone(),
            free_addresses: 60_000,
        };
        self.call("DescribeSubnets", |_| Ok(self.region.zones.iter().map(subnet).collect()))
    }

    async fn security_groups(&self, _: &[Filter]) -> AwsResult<Vec<(String, String)>> {
        Ok(vec![("sg-nodes".into(), "nodes".into())])
    }

    async fn images(&self, filters: &[Filter], _: &[String]) -> AwsResult<Vec<Image>> {
        let ids = filters
            .iter()
            .find(|(name, _)| name == "image-id")
            .map_or(vec!["ami-x86_64".into(), "ami-arm64".into()], |(_, ids)| ids.clone());
        let architecture = |id: &str| if id.contains("arm64") { "arm64" } else { "x86_64" }.to_owned();
        Ok(ids
            .into_iter()
            .map(|id| Image {
                architecture: architecture(&id),
                name: id.clone(),
                id,
                created: Time(0),
                deprecated: None,
            })
            .collect())
    }

    async fn parameter(&self, name: &str) -> AwsResult<String> {
        self.call("GetParameter", |_| {
            Ok(format!("ami-{}", name.split('/').skip(7).take(3).collect::<Vec<_>>().join("-")))
        })
    }

    async fn cluster(&self, _: &str) -> AwsResult<ClusterFacts> {
        Ok(ClusterFacts {
            endpoint: "https://cluster.invalid".into(),
            version: "1.34".into(),
            service_cidr: "10.100.0.0/16".into(),
        })
    }

    async fn profile(&self, name: &str) -> AwsResult<Profile> {
        let found =
            self.account().profiles.get(name).map(|(_, roles)| Profile { name: name.into(), roles: roles.clone() });
        found.ok_or(refusal("GetInstanceProfile", "NoSuchEntity", "no such profile"))
    }

    async fn profiles(&self, path: &str) -> AwsResult<Vec<Profile>> {
        Ok(self
            .account()
            .profiles
            .iter()
            .filter(|(_, (own, _))| own == path)
            .map(|(name, (_, roles))| Profile { name: name.clone(), roles: roles.clone() })
            .collect())
    }

    async fn create_profile(&self, name: &str, path: &str, _: &Labels) -> AwsResult<()> {
        self.call("CreateInstanceProfile", |account| {
            Ok(_ = account.profiles.entry(name.into()).or_insert((path.into(), Vec::new())))
        })
    }

    async fn add_role(&self, profile: &str, role: &str) -> AwsResult<()> {
        self.call("AddRoleToInstanceProfile", |account| {
            Ok(_ = account.profiles.get_mut(profile).map(|(_, roles)| *roles = vec![role.into()]))
        })
    }

    async fn remove_role(&self, profile: &str, _: &str) -> AwsResult<()> {
        self.call("RemoveRoleFromInstanceProfile", |account| {
            Ok(_ = account.profiles.get_mut(profile).map(|(_, roles)| roles.clear()))
        })
    }

    async fn delete_profile(&self, name: &str) -> AwsResult<()> {
        self.call("DeleteInstanceProfile", |account| Ok(_ = account.profiles.remove(name)))
    }

    async fn templates(&self, filters: &[Filter]) -> AwsResult<Vec<(String, Time)>> {
        Ok(self
            .account()
            .templates
            .values()
            .filter(|(template, _)| has_tags(&template.tags, filters))
            .map(|(template, created)| (template.name.clone(), *created))
            .collect())
    }

    async fn create_template(&self, template: &LaunchTemplate) -> AwsResult<()> {
        self.call("CreateLaunchTemplate", |account| {
            let now = account.now();
            account.templates.entry(template.name.clone()).or_insert((template.clone(), now));
            Ok(())
        })
    }

    async fn delete_template(&self, name: &str) -> AwsResult<()> {
        self.call("DeleteLaunchTemplate", |account| Ok(_ = account.templates.remove(name)))
    }

    async fn create_fleet(&self, fleet: &Fleet) -> AwsResult<FleetReply> {
        self.call("CreateFleet", |account| {
            if !fleet.overrides.iter().all(|(template, _)| account.templates.contains_key(template)) {
                return Err(refusal("CreateFleet", "InvalidLaunchTemplateName.NotFoundException", "no such template"));
            }
            match account.fleets.get(&fleet.token).filter(|_| !account.forgets_tokens) {
                Some((first, reply)) if first == fleet => Ok(reply.clone()),
                Some(_) => Err(refusal(
                    "CreateFleet",
                    "IdempotentParameterMismatch",
                    "the token was used with other parameters",
                )),
                None => {
                    let reply = self.launch(account, fleet);
                    account.fleets.insert(fleet.token.clone(), (fleet.clone(), reply.clone()));
                    Ok(reply)
                }
            }
        })
    }

    async fn dry_run(&self, _: &str, choice: &Override, _: &Labels) -> AwsResult<()> {
        self.call("RunInstances", |account| {
            if account.troubles.denies(&choice.instance_type) {
                Err(refusal("RunInstances", "UnauthorizedOperation", DENIAL))
            } else {
                Ok(())
            }
        })
    }

    async fn instances(&self, filters: &[Filter]) -> AwsResult<Vec<InstanceFacts>> {
        self.call("DescribeInstances", |account| {
            let now = account.now();
            account.instances.retain(|_, instance| instance.stopped.is_none_or(|stopped| now < stopped + AFTERLIFE));
            let is_named =
                |id: &String| filters.iter().all(|(name, values)| name != "instance-id" || values.contains(id));
            let listed = account.instances.values().filter(|each| {
                each.visible_from <= now && is_named(&each.facts.id) && has_tags(&each.facts.tags, filters)
            });
            let state = |stopped: Option<Time>| {
                stopped
                    .map_or("running", |stopped| if now < stopped + SHUTDOWN { "shutting-down" } else { "terminated" })
            };
            Ok(listed.map(|each| InstanceFacts { state: state(each.stopped).into(), ..each.facts.clone() }).collect())
        })
    }

    async fn terminate(&self, ids: &[String]) -> AwsResult<()> {
        self.call("TerminateInstances", |account| {
            let now = account.now();
            for instance in
                account.instances.values_mut().filter(|each| each.stopped.is_none() && ids.contains(&each.facts.id))
            {
                instance.stopped = Some(now);
                account.terminated.push(instance.facts.id.clone());
            }
            Ok(())
        })
    }

    async fn tag(&self, id: &str, tags: &Labels) -> AwsResult<()> {
        self.call("CreateTags", |account| {
            Ok(_ = account.instances.get_mut(id).map(|instance| instance.facts.tags.extend(tags.clone())))
        })
    }
}
