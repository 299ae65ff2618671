//! Make-believe AWS: every selector finds something, and every launch works unless it is told not to.

mod calls;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use joiner_api::Time;
use joiner_ec2::Region;
use joiner_ec2::api::*;
use joiner_model::Market;

const PARTITIONS: i32 = 3;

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
    /// The names of the zones that a zonal shift has closed.
    pub shifted: Vec<String>,
    /// Patterns of the actions that the controller's role lacks.
    pub forbidden: Vec<String>,
    /// The names of the zones whose subnet has only a few addresses left.
    pub crowded: Vec<String>,
}

/// A capacity reservation.
#[derive(Clone, Debug, Default)]
pub struct Reserved {
    pub id: String,
    pub instance_type: String,
    pub zone: String,
    pub count: i64,
    /// For a capacity block: how long after its creation it ends.
    pub lasts: Option<Duration>,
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
    withholds_answers: bool,
    pub templates: BTreeMap<String, (LaunchTemplate, Time)>,
    pub profiles: BTreeMap<String, (String, Vec<String>)>,
    /// By receipt: the body, and from when it is visible.
    pub queue: BTreeMap<String, (String, Time)>,
    /// By instance: since when its status check fails.
    pub impaired: BTreeMap<String, Time>,
    /// Each with its end.
    reservations: Vec<(Reserved, Option<Time>)>,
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

    pub fn send(&mut self, body: String) {
        self.serial += 1;
        self.queue.insert(format!("{:09}", self.serial), (body, Time(0)));
    }

    /// The instances of a reservation that ends run on, on demand.
    pub fn reserve(&mut self, all: Vec<Reserved>) {
        for instance in self.instances.values_mut() {
            instance.facts.reservation.take_if(|id| all.iter().all(|each| each.id != *id));
        }
        let now = self.now();
        self.reservations = all.into_iter().map(|each| (each.clone(), each.lasts.map(|lasts| now + lasts))).collect();
    }

    fn reserved_room(&self, id: &str) -> i64 {
        let total = self.reservations.iter().find(|(each, _)| each.id == id).map_or(0, |(each, _)| each.count);
        (total - self.live().filter(|each| each.facts.reservation.as_deref() == Some(id)).count() as i64).max(0)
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

    /// For a driver with a clock of its own. Like EC2, it forgets instances and requests after a while.
    pub fn advance_to(&self, now: Time) {
        let mut account = self.account();
        if account.now.replace(now).is_some_and(|before| before.0 / 3_600_000 != now.0 / 3_600_000) {
            let Account { instances, fleets, terminated, .. } = &mut *account;
            instances.retain(|_, each| each.stopped.is_none_or(|stopped| now < stopped + Duration::from_secs(3600)));
            fleets.retain(|_, (_, reply)| reply.instances.iter().any(|(id, _)| instances.contains_key(id)));
            terminated.clear();
        }
    }

    /// The instances since the last call, each with its user data.
    pub fn take_launched(&self) -> Vec<(InstanceFacts, String)> {
        let mut account = self.account();
        let launched = std::mem::take(&mut account.launched);
        launched
            .iter()
            .map(|id| &account.instances[id])
            .map(|each| (each.facts.clone(), each.user_data.clone()))
            .collect()
    }

    /// While this is on, fleets launch and their requests are never answered.
    pub fn withhold_answers(&self, is_on: bool) {
        self.account().withholds_answers = is_on;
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
        if account.troubles.forbidden.iter().any(|pattern| matches(pattern, action)) {
            return Err(refusal(action, "AccessDenied", "the role does not allow this"));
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
        let rank = |choice: &Override| fleet.ranking.iter().position(|name| *name == choice.instance_type);
        priced.sort_by(|a, b| rank(a.2).cmp(&rank(b.2)).then(a.0.1.total_cmp(&b.0.1)));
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
                let reservation = template.reservation.map(|reservation| reservation.id);
                if reservation.as_ref().is_some_and(|id| account.reserved_room(id) == 0) {
                    reply.errors.push(error(choice, "ReservationCapacityExceeded", "the reservation is used up"));
                    break;
                }
                let is_partitioned = template.placement_group.is_some_and(|id| id.contains("partition"));
                let facts = InstanceFacts {
                    instance_type: choice.instance_type.clone(),
                    zone: zone.to_string(),
                    subnet: choice.subnet.clone(),
                    image: template.image,
                    security_groups: template.security_groups,
                    is_spot,
                    reservation,
                    partition: template.partition.or(is_partitioned.then_some(1 + account.serial as i32 % PARTITIONS)),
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
